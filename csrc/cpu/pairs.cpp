#include "pairs.h"

namespace pk::PK_ISA {
namespace {

#if defined(__AVX512F__)
// The 2 W values in their order. Written out, so that no other code is compiled for processors that have it.
PK_INLINE Vec pair_across(Vec low, Vec high) {
  Vec pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(low), "v"(high));
  return pairs;
}

PK_INLINE Vec pair_down(Vec even, Vec odd) {
  return (Vec)_mm512_permutexvar_epi16((__m512i)(lanes() * 0x10001 + (16 << 16)), (__m512i)pair_across(even, odd));
}

// As `read`, with no branch.
template <class T>
PK_INLINE Vec read_masked(T, const char* row, Index i, Index n) {
  const __mmask16 valid = __mmask16((1u << min(max(n - i, 0), W)) - 1);
  if constexpr (sizeof(typename T::Raw) == sizeof(Vec))
    return _mm512_maskz_loadu_ps(valid, row + i * 4);
  else
    return T::decode((Halves)_mm256_maskz_loadu_epi16(valid, row + i * 2));
}

void pack_down(Rows from, Index rows, Index cols, Panels to, float factor) {
  with_type(from.dtype, [=](auto type) {
    for (Index i = 0; i < rows; i += 2) {
      const char *const even = from.row(i), *const odd = from.row(min(i + 1, rows - 1));
      const Index odd_cols = i + 1 < rows ? cols : 0;
      float* target = to.from(i / 2, 0).data;
      for (Index j = 0; j < cols; j += W, target += to.vector)
        store(target,
              pair_down(read_masked(type, even, j, cols) * factor, read_masked(type, odd, j, odd_cols) * factor));
    }
  });
}

template <class T>
PK_INLINE Vec read_pairs(T type, const char* row, Index j, Index cols, float factor = 1) {
  return pair_across(read_masked(type, row, j, cols) * factor, read_masked(type, row, j + W, cols) * factor);
}

void pack_across(Rows from, Index rows, Index cols, Panels to) {
  with_type(from.dtype, [=](auto type) {
    for (Index i = 0; i < rows; i += W)
      for (Index j = 0; j < cols; j += 2 * W) {
        Vec block[W];
        for (Index r = 0; r < W; ++r) block[r] = i + r < rows ? read_pairs(type, from.row(i + r), j, cols) : Vec{};
        transpose(block);
        float* const target = to.from(j / 2, i).data;
        for (Index c = 0; c < W; ++c)
          if (j + 2 * c < cols) store(target + c * to.row, block[c]);
      }
  });
}

void multiply_rounded(Index M, Index N, Index K, Left a, Right b, Matrix c, Addend addend, Lookahead* ahead,
                      float factor) {
  constexpr Index HEIGHT = 96, DEPTH = 256, STRIDE = DEPTH / 2 + W;
  alignas(64) float memory[HEIGHT * STRIDE];
  const Index height = round_up(cdiv(M, cdiv(M, HEIGHT)), MR), step = round_up(cdiv(K, cdiv(K, DEPTH)), 2);
  for (Index k = 0; k < K; k += step)
    for (Index first = 0; first < M; first += height) {
      const Index rows = min(height, M - first), depth = min(step, K - k);
      float* const corner = (float*)a.data + first * a.row + k * a.step;
      const Matrix left{memory, a.step == 1 ? spread_stride(cdiv(depth, 2)) : round_up(rows, W)};
      if (a.step != 1) pack_down(Matrix{corner, a.step}.as_rows(), depth, rows, left, 1 / factor);
      for (Index i = 0; a.step == 1 && i < rows; ++i)
        for (Index j = 0; j < depth; j += 2 * W)
          store(left.row(i) + j / 2, read_pairs(Float32{}, (char*)(corner + i * a.row), j, depth, 1 / factor));
      const Matrix added = k ? c : addend.matrix;
      multiply_pairs(rows, N, cdiv(depth, 2), a.step == 1 ? Left(left) : transposed(left), b.from(k, 0).panels,
                     c.from(first), {added.data ? added.from(first) : added, k ? nullptr : addend.bias},
                     factor * b.factor, ahead);
    }
}
#else  // nothing is in pairs
void pack_down(Rows, Index, Index, Panels, float) { __builtin_trap(); }
void pack_across(Rows, Index, Index, Panels) { __builtin_trap(); }
void multiply_rounded(Index, Index, Index, Left, Right, Matrix, Addend, Lookahead*, float) { __builtin_trap(); }
#endif

}  // namespace

void pack(Rows from, Index rows, Index cols, Right to) {
  to.pairs ? pack_down(from, rows, cols, to.panels, 1 / to.factor) : pack(from, rows, cols, to.panels);
}

void pack_transposed(Rows from, Index rows, Index cols, Right to) {
  to.pairs ? pack_across(from, rows, cols, to.panels) : pack_transposed(from, rows, cols, to.panels);
}

Right as_right(Matrix from, Index rows, Index cols, bool pairs, float* spare, float factor) {
  if (!pairs) return {from, false};
  const Right paired{Right::packed(spare, rows, true).panels, true, factor};
  pack(from.as_rows(), rows, cols, paired);
  return paired;
}

void multiply(Index M, Index N, Index K, Left a, Right b, Matrix c, Addend addend, Lookahead* ahead, float factor) {
  if (b.pairs) return multiply_rounded(M, N, K, a, b, c, addend, ahead, factor);
  multiply(M, N, K, a, b.panels, c, addend, ahead);
}

}  // namespace pk::PK_ISA
