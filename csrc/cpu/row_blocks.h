// What the kernels that go through a matrix row by row share: blocks of rows, and dropout.
#pragma once

#include "dropout.h"
#include "rows.h"
#include "tasks.h"

namespace pk::PK_ISA {

// Calls `body(first, end)` for blocks of rows that are each worth a thread's while.
template <class Body>
void for_row_blocks(int threads, Index rows, Index cols, Body body) {
  const Index size = cdiv(16384, cols);
  parallel_for(threads, cdiv(rows, size), [&](Index block) { body(block * size, min((block + 1) * size, rows)); });
}

class RowDropout {
 public:
  struct Row {
    const float* keys;  // null without dropout
    uint32_t key, half_threshold;
    float rescale;

    PK_INLINE Vec operator()(Vec x, Index col) const {
      return keys ? keep(keep_mask(key, keys + col, half_threshold), x * rescale) : x;
    }
  };

  RowDropout(const Dropout& dropout, Index cols)
      : dropout_(dropout), stream_(dropout, 0), keys_(dropout.on ? round_up(cols, W) : 0) {
    if (dropout.on) stream_.column_keys(0, cols, keys_);
  }

  Row row(Index i) const { return {keys_, stream_.row_key(i), dropout_.half_threshold, dropout_.rescale}; }

 private:
  const Dropout& dropout_;
  const Stream stream_;
  Buffer keys_;
};

}  // namespace pk::PK_ISA
