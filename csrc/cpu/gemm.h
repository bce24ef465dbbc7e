// The float32 matrix product under every kernel.
#pragma once

#include "lookahead.h"
#include "rows.h"

namespace pk::PK_ISA {

constexpr Index MR = 6;                // rows of the block of results that stays in registers
constexpr Index NV = W == 16 ? 4 : 2;  // its vectors across
constexpr Index FEW_ROWS = 4;          // up to here, packing an operand costs more than it saves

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

// The same for one panel of b, in one running sum. With `pairs`, each element of a and b holds two bfloat16 values,
// neighbours along K, and K counts the pairs. That needs AVX-512's instructions for them, to which a denormal is 0.
constexpr bool HAS_PAIRS = W == 16;
void multiply_panel(Index M, Index N, Index K, bool pairs, Left a, Panels b, Matrix c, Addend addend, Lookahead* ahead);

// c [M, N] = a [M, K] b^T by dot products, for FEW_ROWS; b [N, K] is read where it lies.
void multiply_unpacked(Index M, Index N, Index K, Matrix a, Rows b, Matrix c);

}  // namespace pk::PK_ISA
