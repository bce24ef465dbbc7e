// What the kernels that go through a matrix row by row share: blocks of rows, working rows, and dropout.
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

PK_INLINE float total(const float* row, Index n) {
  Vec even{}, odd{};
  Index j = 0;
  for (; j + W < n; j += 2 * W) even += load(row + j), odd += load(row + j + W);
  return sum(j < n ? even + odd + load(row + j) : even + odd);
}

PK_INLINE float dot(const float* a, const float* b, Index n) {
  Vec sums[4] = {};
  Index j = 0;
  for (; j + 3 * W < n; j += 4 * W)
    for (Index k = 0; k < 4; ++k) sums[k] += load(a + j + k * W) * load(b + j + k * W);
  for (; j < n; j += W) sums[0] += load(a + j) * load(b + j);
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Adds a row of the caller's to a working row.
inline void add_row(Rows from, Index n, float* to, float factor = 1) {
  with_type(from.dtype, [=](auto type) {
    for (Index j = 0; j < n; j += W) store(to + j, load(to + j) + read(type, from.data, j, n) * factor);
  });
}

// A vector of the caller's, plus `shift`, as a working row. An absent vector counts as zeros.
struct Line : Buffer {
  Line(const Tensor& t, Index n, float shift = 0) : Buffer(round_up(n, W)) {
    for (Index j = 0; j < n; j += W) store(*this + j, keep(lanes() < int32_t(n - j), splat(shift)));
    if (t.data) add_row(rows_of(t), n, *this);
  }
};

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
