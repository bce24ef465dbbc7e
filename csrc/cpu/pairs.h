// Products on AVX-512's bfloat16 instructions, for the kernels whose working memory is float32.
// A float's place then holds a pair of bfloat16 values, neighbours along the sum. A denormal counts as 0.
#pragma once

#include "gemm.h"

namespace pk::PK_ISA {

// The right operand of a product, in floats or in pairs.
struct Right {
  Panels panels;
  bool pairs;
  float factor = 1;  // by which a product in pairs is multiplied

  static Right packed(float* data, Index rows, bool pairs) {
    return {Panels::packed(data, pairs ? cdiv(rows, 2) : rows), pairs};
  }
  Right from(Index k, Index col) const { return {panels.from(pairs ? k / 2 : k, col), pairs, factor}; }
};

// As those for `Panels`.
void pack(Rows from, Index rows, Index cols, Right to);
void pack_transposed(Rows from, Index rows, Index cols, Right to);

// Working rows as a right operand: where they lie, or in pairs in `spare`. Rows that are bfloat16 values times some
// `factor` lose nothing, since that is taken out before they are rounded.
Right as_right(Matrix from, Index rows, Index cols, bool pairs, float* spare, float factor = 1);

// As that for `Panels`. Where b is in pairs, a is rounded to them, without its `factor`.
void multiply(Index M, Index N, Index K, Left a, Right b, Matrix c, Addend addend = {}, Lookahead* ahead = nullptr,
              float factor = 1);

}  // namespace pk::PK_ISA
