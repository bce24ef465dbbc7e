// What the kernels ask of the operating system: threads and pages.
#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "api.h"

namespace pk {

// torch's own OpenMP team where the compiler has OpenMP, else short-lived threads.
void run_threads(int threads, void (*work)(void*), void* context) {
  if (threads <= 1) return work(context);
  std::exception_ptr failure;
  std::mutex lock;
  auto guarded = [&] {
    try {
      work(context);
    } catch (...) {
      std::lock_guard<std::mutex> hold(lock);
      failure = std::current_exception();
    }
  };
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  guarded();
#else
  std::vector<std::thread> others;
  for (int i = 1; i < threads; ++i) others.emplace_back(guarded);
  guarded();
  for (auto& other : others) other.join();
#endif
  if (failure) std::rethrow_exception(failure);
}

// malloc often hands out large blocks fresh from the system, and faulting them in 4 KiB at a time can take
// longer than the kernel that fills them. So ask for huge pages, as NumPy does for its arrays.
void expect_writes([[maybe_unused]] uintptr_t address, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t HUGE_PAGE = 2 << 20;
  const uintptr_t begin = (address + HUGE_PAGE - 1) & -HUGE_PAGE, end = (address + bytes) & -HUGE_PAGE;
  if (begin >= end) return;
  madvise((void*)begin, end - begin, MADV_HUGEPAGE);
  constexpr int POPULATE_WRITE = 23;  // maps both ends in one call each; Linux before 5.14 declines
  const uintptr_t first_page = address & -uintptr_t(sysconf(_SC_PAGESIZE));
  madvise((void*)first_page, begin - first_page, POPULATE_WRITE);
  madvise((void*)end, address + bytes - end, POPULATE_WRITE);
#endif
}

}  // namespace pk
