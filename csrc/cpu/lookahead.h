// Fetches the rows that a kernel will need next, a few lines between one block of a product and the next.
// The processor cannot foresee them, and in one burst the fetches would stall instead of hiding behind arithmetic.
#pragma once

#include "rows.h"

namespace pk::PK_ISA {

class Lookahead {
 public:
  // Forgets what is left: by now it is too late for that.
  void clear() { count_ = next_ = 0, now_.rows = 0; }

  void add(Rows from, Index rows, Index cols) {
    if (!from.data || rows <= 0 || count_ == CAPACITY) return;
    const Index size = element_size(from.dtype);
    queue_[count_++] = {from.data, from.stride * size, rows, cols * size, 0};
  }

  PK_INLINE void advance(Index pieces) {
    for (; pieces > 0; --pieces) {
      if (now_.rows == 0) {
        if (next_ == count_) return;
        now_ = queue_[next_++];
      }
      const uintptr_t piece = uintptr_t(now_.row) + now_.offset;  // may pass the row's end, which is harmless
      for (Index byte = 0; byte < PIECE; byte += 64) __builtin_prefetch((const char*)(piece + byte), 0, 2);
      if ((now_.offset += PIECE) >= now_.bytes) now_.offset = 0, now_.row += now_.stride, --now_.rows;
    }
  }

 private:
  static constexpr Index PIECE = 256, CAPACITY = 8;
  struct Region {
    const char* row;
    Index stride, rows, bytes, offset;
  };
  Region queue_[CAPACITY], now_{};
  Index count_ = 0, next_ = 0;
};

}  // namespace pk::PK_ISA
