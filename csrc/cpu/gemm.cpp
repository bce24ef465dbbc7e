#include "gemm.h"

namespace pk::PK_ISA {
namespace {

constexpr Index KC = W == 16 ? 128 : 256;  // a panel of b this deep stays in the first-level cache

// ROWS x VECTORS results in registers, for `blocks` blocks of rows in turn.
template <int ROWS, int VECTORS, bool TRANSPOSED>
void micro_kernel(Index blocks, Index K, const Left& a, const Panels& b, const Matrix& c, Lookahead& ahead, const Addend& addend) {
  const Index a_row = TRANSPOSED ? 1 : a.row, a_step = TRANSPOSED ? a.step : 1;
  const Index b_row = b.row, b_vector = b.vector, c_stride = c.stride;
  for (Index first = 0; first < blocks * ROWS; first += ROWS) {
    ahead.advance(1 + K / 48);
    float* const target = c.row(first);
    Vec acc[ROWS][VECTORS];
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; ++i) {
      __builtin_prefetch(target + i * c_stride, 1);
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; ++j) acc[i][j] = Vec{};
    }
    const float *left = a.data + first * a_row, *right = b.data;
#pragma GCC unroll 4
    for (Index k = 0; k < K; ++k, left += a_step, right += b_row) {
      Vec across[VECTORS];
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; ++j) across[j] = load(right + j * b_vector);
#pragma GCC unroll 6
      for (int i = 0; i < ROWS; ++i) {
        const Vec down = splat(left[i * a_row]);
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; ++j) acc[i][j] += down * across[j];
      }
    }
    auto add = [&](const float* from, Index stride) __attribute__((always_inline)) {
#pragma GCC unroll 6
      for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; ++j) acc[i][j] += load(from + i * stride + j * W);
    };
    if (addend.bias) add(addend.bias, 0);
    if (addend.matrix.data) add(addend.matrix.row(first), addend.matrix.stride);
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; ++j) store(target + i * c_stride + j * W, acc[i][j]);
  }
}

using MicroKernel = void (*)(Index, Index, const Left&, const Panels&, const Matrix&, Lookahead&, const Addend&);

template <bool TRANSPOSED, int ROWS = MR, int VECTORS = NV>
PK_INLINE MicroKernel micro_kernel_for(Index rows, Index vectors) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return micro_kernel_for<TRANSPOSED, ROWS - 1, VECTORS>(rows, vectors);
  if constexpr (VECTORS > 1)
    if (vectors < VECTORS) return micro_kernel_for<TRANSPOSED, ROWS, VECTORS - 1>(rows, vectors);
  return micro_kernel<ROWS, VECTORS, TRANSPOSED>;
}

PK_INLINE Addend moved(Addend addend, Index row, Index col) {
  return {addend.matrix.data ? addend.matrix.from(row, col) : Matrix{}, addend.bias ? addend.bias + col : nullptr};
}

// One panel of b, `vectors` wide, against all rows of a.
void sweep(Index M, Index vectors, Index K, Left a, Panels b, Matrix c, Lookahead& ahead, Addend addend) {
  auto run = [&](Index first, Index rows, Index blocks) {
    const MicroKernel kernel = a.step == 1 ? micro_kernel_for<false>(rows, vectors) : micro_kernel_for<true>(rows, vectors);
    kernel(blocks, K, {a.data + first * a.row, a.row, a.step}, b, c.from(first), ahead, moved(addend, first, 0));
  };
  // A block of under four rows has too few sums in flight to hide their latency: share out the last two.
  const Index rest = M % MR, whole = M / MR - (rest && rest < 4 && M > MR), tail = M - whole * MR;
  if (whole) run(0, MR, whole);
  if (tail > MR) {
    run(whole * MR, 4, 1);
    run(whole * MR + 4, tail - 4, 1);
  } else if (tail) {
    run(whole * MR, tail, 1);
  }
}

}  // namespace

void multiply(Index M, Index N, Index K, Left a, Panels b, Matrix c, Lookahead& ahead, Addend addend) {
  alignas(64) float panel[KC * NV * W];
  const Index depth = cdiv(K, cdiv(K, KC));
  // Rows far apart share a few cache sets and would evict each other, so a panel that is reused is copied.
  const bool copy = M > MR && b.row * depth > 8192 && b.row % 64 == 0;
  for (Index k = 0; k < K; k += depth) {
    const Index steps = min(depth, K - k);
    for (Index col = 0; col < N; col += NV * W) {
      const Index vectors = min(NV, cdiv(N - col, W));
      Panels right = b.from(k, col);
      if (copy) {
        for (Index i = 0; i < steps; ++i)
          for (Index j = 0; j < NV; ++j)
            if (j < vectors) store(panel + (i * NV + j) * W, load(right.data + i * right.row + j * right.vector));
        right = {panel, NV * W, W};
      }
      sweep(M, vectors, steps, {a.data + k * a.step, a.row, a.step}, right, c.from(0, col), ahead,
            moved(k ? Addend{c} : addend, 0, col));
    }
  }
}

void multiply_unpacked(Index M, Index N, Index K, Matrix a, Rows b, Matrix c) {
  with_type(b.dtype, [&](auto type) {
    for (Index col = 0; col < N; col += W) {
      const char* sources[W];
      for (Index j = 0; j < W; ++j) sources[j] = b.row(min(col + j, N - 1));
      const Ints valid = lanes() < int32_t(min(N - col, W));
      for (Index i = 0; i < M; ++i) {
        Vec sums[W] = {};
        Index k = 0;
        for (; k + W <= K; k += W)
          for (Index j = 0; j < W; ++j) sums[j] += load(a.row(i) + k) * read(type, sources[j], k, k + W);
        if (k < K)
          for (Index j = 0; j < W; ++j) sums[j] += load(a.row(i) + k) * read(type, sources[j], k, K);
        transpose(sums);
        for (Index step = W / 2; step; step /= 2)
          for (Index j = 0; j < step; ++j) sums[j] += sums[j + step];
        store(c.row(i) + col, keep(valid, sums[0]));
      }
    }
  });
}

}  // namespace pk::PK_ISA
