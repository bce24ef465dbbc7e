// Sharing work among threads, and the scratch memory that each one owns.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

class Buffer {
 public:
  explicit Buffer(Index floats) : data_(allocate(floats)) {}
  ~Buffer() { __builtin_free(data_); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  operator float*() const { return data_; }

 private:
  float* data_;
};

// Hands out 0 .. count - 1, each once. No result may depend on which thread gets which.
class Tasks {
 public:
  explicit Tasks(Index count) : count_(count) {}
  bool next(Index& task) { return (task = __atomic_fetch_add(&next_, 1, __ATOMIC_RELAXED)) < count_; }

 private:
  Index count_, next_ = 0;
};

// Calls `body(tasks)` on each thread. The team is torch's whole one or this thread alone, because OpenMP
// ends and restarts threads whenever a team's size changes.
template <class Body>
void parallel(int threads, Index count, Body body) {
  Tasks tasks(count);
  auto work = [&] { body(tasks); };
  run_threads(count > 1 ? threads : 1, [](void* context) { (*static_cast<decltype(work)*>(context))(); }, &work);
}

template <class Body>
void parallel_for(int threads, Index count, Body body) {
  parallel(threads, count, [&](Tasks& tasks) {
    for (Index task; tasks.next(task);) body(task);
  });
}

}  // namespace pk::PK_ISA
