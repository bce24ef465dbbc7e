// Threads: torch's own OpenMP team where the compiler has OpenMP, else short-lived ones.
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "api.h"

namespace pk {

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

}  // namespace pk
