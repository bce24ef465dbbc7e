// The float32 matrix product under every kernel.
#pragma once

#include "lookahead.h"
#include "rows.h"

namespace pk::PK_ISA {

constexpr Index MR = 6;              // rows of the block of results that stays in registers
constexpr Index NV = REGISTERS / 8;  // its vectors across
constexpr Index FEW_ROWS = 4;        // up to here, packing an operand costs more than it saves

// The left operand: element (i, k) is at data + i * row + k * step, and one of the two is 1.
struct Left {
  const float* data;
  Index row, step;

  Left(const float* data, Index row, Index step) : data(data), row(row), step(step) {}
  Left(Matrix m) : Left(m.data, m.stride, 1) {}
};
PK_INLINE Left transposed(Matrix m) { return {m.data, 1, m.stride}; }

// What is added to a product on its way out. `matrix` may be the result itself.
struct Addend {
  Matrix matrix{};
  const float* bias = nullptr;  // one value a column
};

// c [M, N] = a [M, K] b [K, N] + addend. Columns are computed up to a whole vector.
void multiply(Index M, Index N, Index K, Left a, Panels b, Matrix c, Addend addend = {}, Lookahead* ahead = nullptr);

// The same in one running sum.
void multiply_panel(Index M, Index N, Index K, Left a, Panels b, Matrix c, Addend addend, Lookahead* ahead);

// So is this, where a and b are in the pairs of pairs.h, and K counts those. It multiplies a b by `factor`.
constexpr bool HAS_PAIRS = W == 16;
void multiply_pairs(Index M, Index N, Index K, Left a, Panels b, Matrix c, Addend addend, float factor,
                    Lookahead* ahead);

// c [M, N] = a [M, K] b^T by dot products, for FEW_ROWS; b [N, K] is read where it lies.
void multiply_unpacked(Index M, Index N, Index K, Matrix a, Rows b, Matrix c);

}  // namespace pk::PK_ISA
