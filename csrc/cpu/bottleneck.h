// What the kernels with a rank-r middle share: packed weights, blocks of rows, and gradients summed by slot.
#pragma once

#include "pairs.h"
#include "tasks.h"

namespace pk::PK_ISA {

constexpr Index SMALL_RANK = 64;

// At a small rank memory is the limit, and short blocks keep the wide rows in the cache. At a large one
// the weights do not fit there, and tall blocks pay for fetching them.
inline Index block_rows(Index rank, Index rows) {
  const Index most = rank <= SMALL_RANK ? 24 : 192;
  return round_up(cdiv(rows, cdiv(rows, most)), MR);
}

// Float32 rows of a thread's own.
class Scratch {
 public:
  Scratch(Index rows, Index cols, bool needed = true)
      : memory_(needed ? rows * spread_stride(cols) : 0), stride_(spread_stride(cols)) {}
  operator Matrix() const { return {memory_, stride_}; }

 private:
  Buffer memory_;
  Index stride_;
};

// A weight [rows, cols], or its transpose, as the right operand of a product.
class Weight {
 public:
  Weight(const Tensor& weight, Index rows, Index cols, bool transposed, bool needed, bool pairs, int threads)
      : memory_(needed ? (transposed ? cols * round_up(rows, W) : rows * round_up(cols, W)) : 0),
        panels_(Right::packed(memory_, transposed ? cols : rows, pairs)) {
    constexpr Index STRIPE = 64;
    parallel_for(rows * cols > 32768 ? threads : 1, needed ? cdiv(rows, STRIPE) : 0, [&](Index stripe) {
      const Index first = stripe * STRIPE, count = min(STRIPE, rows - first);
      if (transposed)
        pack_transposed(rows_of(weight).from(first), count, cols, panels_.from(0, first));
      else
        pack(rows_of(weight).from(first), count, cols, panels_.from(first, 0));
    });
  }
  operator Right() const { return panels_; }

 private:
  Buffer memory_;
  Right panels_;
};

inline void add_rows(Matrix from, Index rows, Index cols, float* total) {
  for (Index i = 0; i < rows; i += 4) {  // four rows at a time: fewer stores, and shorter chains of rounding
    const Index count = min(4, rows - i);
    for (Index j = 0; j < cols; j += W) {
      Vec part = load(from.row(i) + j);
      for (Index r = 1; r < count; ++r) part += load(from.row(i + r) + j);
      store(total + j, load(total + j) + part);
    }
  }
}

// A gradient that each slot sums for itself. The slots are then added in order, so results repeat exactly.
class Partial {
 public:
  Partial(const Tensor& grad, Index slots, Index rows, Index cols)
      : grad_(grad), slots_(slots), rows_(rows), cols_(cols), memory_(slots * rows, cols, grad.data) {}

  // Adds narrow^T wide, over a block of `count` rows. `turned` is room for that transpose at a large rank:
  // down its columns, a wide operand would cost a cache line a step. With room for `wide` in pairs, it is made in them.
  void add_product(Index slot, bool first, Index count, Matrix narrow, Matrix wide, Matrix turned, float* paired,
                   Lookahead* ahead = nullptr) const {
    const bool turn = rows_ > SMALL_RANK && !paired;
    if (turn) pack_transposed(narrow.as_rows(), count, rows_, turned);
    multiply(rows_, cols_, count, turn ? Left(turned) : transposed(narrow),
             as_right(wide, count, cols_, paired, paired), of(slot), {first ? Matrix{} : of(slot)}, ahead);
  }

  // Adds the sums of a block's columns, by way of one spare row.
  void add_column_sums(Index slot, bool first, Index count, Matrix from, Matrix spare) const {
    if (first) fill_zero(of(slot), 1, cols_);
    fill_zero(spare, 1, cols_);
    add_rows(from, count, cols_, spare.data);
    add_rows(spare, 1, cols_, of(slot).data);
  }

  void emit(bool transposed, float factor, int threads) const {
    parallel(rows_ * cols_ * slots_ > 65536 ? threads : 1, grad_.data ? cdiv(cols_, STRIPE) : 0, [&](Tasks& tasks) {
      const Scratch turned(STRIPE, rows_, transposed);
      for (Index stripe; tasks.next(stripe);) {
        const Index col = stripe * STRIPE, cols = min(STRIPE, cols_ - col);
        const Matrix total = of(0).from(0, col);
        for (Index i = 0; slots_ > 1 && i < rows_; ++i)
          add_rows({of(1).row(i) + col, rows_ * total.stride}, slots_ - 1, cols, total.row(i));
        if (transposed) {
          pack_transposed(total.as_rows(), rows_, cols, Matrix(turned));
          store_rows(turned, cols, rows_, rows_of(grad_).from(col), factor);
        } else {
          store_rows(total, rows_, cols, rows_of(grad_).from(0, col), factor);
        }
      }
    });
  }

 private:
  Matrix of(Index slot) const { return Matrix(memory_).from(slot * rows_); }

  static constexpr Index STRIPE = 64;
  const Tensor& grad_;
  Index slots_, rows_, cols_;
  Scratch memory_;
};

// y = z up^T + bias + residual for a block of rows, from `up_t` if it is packed and else from `up`.
inline void project_up(Index rows, Index cols, Index rank, Matrix z, Rows up, Right up_t, float* bias, Rows residual,
                       Rows out, Matrix spare) {
  const bool direct = out.usable_in_place(cols);
  const Matrix y = direct ? Matrix{(float*)out.data, out.stride} : spare;
  if (up_t.panels.data) {
    multiply(rows, cols, rank, z, up_t, y, {residual.data ? as_floats(residual, rows, cols, y) : Matrix{}, bias});
  } else {
    multiply_unpacked(rows, cols, rank, z, up, y);
    const Scratch row(1, cols, residual.data && !direct);
    for (Index i = 0; i < rows; ++i) {
      if (bias) add_rows({bias, 0}, 1, cols, y.row(i));
      if (residual.data) add_rows(as_floats(residual.from(i), 1, cols, row), 1, cols, y.row(i));
    }
  }
  if (!direct) store_rows(y, rows, cols, out);
}

}  // namespace pk::PK_ISA
