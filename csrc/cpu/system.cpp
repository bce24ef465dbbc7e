// What the kernels ask of the operating system: threads and pages.
#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <atomic>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "api.h"

namespace pk {

constexpr uintptr_t HUGE_PAGE = 2 << 20;
#if defined(__SANITIZE_ADDRESS__)
constexpr bool EXACT_SIZES = true;  // slack would hide an overrun
#else
constexpr bool EXACT_SIZES = false;
#endif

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
#if defined(MADV_HUGEPAGE)
void expect_writes(const Block* blocks, Index count, int threads) {
  struct Ends {
    std::vector<Block> list;
    std::atomic<size_t> next{0};
  } ends;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (const Block* block = blocks; block < blocks + count; ++block) {
    const uintptr_t begin = (block->begin + HUGE_PAGE - 1) & -HUGE_PAGE, end = block->end & -HUGE_PAGE;
    if (begin >= end) continue;
    madvise((void*)begin, end - begin, MADV_HUGEPAGE);
    for (const Block rest : {Block{block->begin & -page, begin}, Block{end, block->end & -page}}) {
      unsigned char resident = 1;
      if (rest.begin < rest.end) mincore((void*)((rest.begin + rest.end) / 2 & -page), 1, &resident);
      if (!(resident & 1)) ends.list.push_back(rest);
    }
  }
  // What no huge page covers is mapped a whole run at a time.
  auto populate = [](void* context) {
    constexpr int POPULATE_WRITE = 23;  // Linux before 5.14 declines it
    auto& [list, next] = *static_cast<Ends*>(context);
    for (size_t i; (i = next++) < list.size();)
      madvise((void*)list[i].begin, list[i].end - list[i].begin, POPULATE_WRITE);
  };
  run_threads(ends.list.size() > 1 ? threads : 1, populate, &ends);
}
#else
void expect_writes(const Block*, Index, int) {}
#endif

float* allocate(Index floats) {
  if (floats == 0) return nullptr;
  const size_t bytes = floats * sizeof(float);
  void* memory = nullptr;
  if (bytes < HUGE_PAGE / 2 || EXACT_SIZES) {
    if (posix_memalign(&memory, 64, bytes)) throw std::bad_alloc();
  } else {
    const size_t rounded = (bytes + HUGE_PAGE - 1) & -HUGE_PAGE;
    if (posix_memalign(&memory, HUGE_PAGE, rounded)) throw std::bad_alloc();
    const Block block{uintptr_t(memory), uintptr_t(memory) + rounded};
    expect_writes(&block, 1, 1);
  }
  return static_cast<float*>(memory);
}

}  // namespace pk
