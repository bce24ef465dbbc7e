#include "gemm.h"

namespace pk::PK_ISA {
namespace {

constexpr Index KC = W == 16 ? 128 : 256;  // a panel of b this deep stays in the first-level cache

constexpr Index SHALLOW = 64;  // a product no deeper than this is bound by writing its result

// A product from some row and column on.
struct Product {
  Index K;
  Left a;
  Panels b;
  Matrix c;
  Addend addend;
  bool pairs = false;
  float factor = 1;  // only with pairs

  PK_INLINE Product from(Index row, Index col) const {
    const Matrix added = addend.matrix.data ? addend.matrix.from(row, col) : Matrix{};
    return {K,
            {a.data + row * a.row, a.row, a.step},
            b.from(0, col),
            c.from(row, col),
            {added, addend.bias ? addend.bias + col : nullptr},
            pairs,
            factor};
  }
};

template <bool PAIRS>
PK_INLINE void multiply_add(Vec& sum, Vec a, Vec b) {
#if defined(__AVX512F__)  // written out, so that no other code is compiled for processors that have it
  if constexpr (PAIRS) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
  if constexpr (!PAIRS) sum += a * b;
}

// Blocks of ROWS x VECTORS results, each kept in registers: `blocks` of them, going down or across.
template <int ROWS, int VECTORS, bool TRANSPOSED, bool PAIRS = false>
void micro_kernel(const Product& p, Index blocks, bool across, Lookahead* ahead) {
  const Index K = p.K, a_row = TRANSPOSED ? 1 : p.a.row, a_step = TRANSPOSED ? p.a.step : 1;
  const Index b_row = p.b.row, b_vector = p.b.vector, pieces = 1 + K / 48;
  for (Index block = 0; block < blocks; ++block) {
    const Index row = across ? 0 : block * ROWS, vector = across ? block * VECTORS : 0;
    if (ahead) ahead->advance(pieces);
    Vec acc[ROWS][VECTORS];
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; ++j) acc[i][j] = Vec{};
    if (K > 24)
#pragma GCC unroll 6
      for (int i = 0; i < ROWS; ++i) __builtin_prefetch(p.c.row(row + i) + vector * W, 1);
    const float *left = p.a.data + row * a_row, *right = p.b.data + vector * b_vector;
#pragma GCC unroll 4
    for (Index k = 0; k < K; ++k, left += a_step, right += b_row) {
      Vec rights[VECTORS];
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; ++j) rights[j] = load(right + j * b_vector);
#pragma GCC unroll 6
      for (int i = 0; i < ROWS; ++i) {
        const Vec one = PAIRS ? splat_bits(left + i * a_row) : splat(left[i * a_row]);
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; ++j) multiply_add<PAIRS>(acc[i][j], one, rights[j]);
      }
    }
    auto each = [&](auto* at, Index stride, auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 6
      for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
        for (int j = 0; j < VECTORS; ++j) visit(acc[i][j], at + i * stride + (vector + j) * W);
    };
    auto add = [](Vec& result, const float* from) { result += load(from); };
    if (PAIRS && p.factor != 1) each(p.c.row(row), 0, [&](Vec& result, float*) { result *= p.factor; });
    if (p.addend.bias) each(p.addend.bias, 0, add);
    if (p.addend.matrix.data) each(p.addend.matrix.row(row), p.addend.matrix.stride, add);
    each(p.c.row(row), p.c.stride, [](Vec result, float* to) { store(to, result); });
  }
}

template <int ROWS = MR, int VECTORS = NV>
PK_INLINE void run(const Product& p, Index rows, Index vectors, Index blocks, bool across, Lookahead* ahead) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return run<ROWS - 1, VECTORS>(p, rows, vectors, blocks, across, ahead);
  if constexpr (VECTORS > 1)
    if (vectors < VECTORS) return run<ROWS, VECTORS - 1>(p, rows, vectors, blocks, across, ahead);
  if constexpr (HAS_PAIRS)
    if (p.pairs)
      return (p.a.step == 1 ? micro_kernel<ROWS, VECTORS, false, true>
                            : micro_kernel<ROWS, VECTORS, true, true>)(p, blocks, across, ahead);
  (p.a.step == 1 ? micro_kernel<ROWS, VECTORS, false> : micro_kernel<ROWS, VECTORS, true>)(p, blocks, across, ahead);
}

// Calls `body(first, rows, blocks)` for runs of equal blocks that cover M rows. A block of under four rows
// has too few sums in flight to hide their latency, so the last two blocks share such a rest.
template <class Body>
PK_INLINE void split_rows(Index M, Body body) {
  const Index rest = M % MR, whole = M / MR - (rest && rest < 4 && M > MR), tail = M - whole * MR;
  if (whole) body(0, MR, whole);
  if (tail > MR) body(whole * MR, 4, 1);
  if (tail) body(tail > MR ? M - tail + 4 : M - tail, tail > MR ? tail - 4 : tail, 1);
}

// Along the rows of c, as the processor's own prefetcher expects.
void multiply_across(Index M, Index vectors, const Product& p, Lookahead* ahead) {
  split_rows(M, [&](Index first, Index rows, Index blocks) {
    for (Index row = first; row < first + blocks * rows; row += rows) {
      run(p.from(row, 0), rows, NV, vectors / NV, true, ahead);
      if (vectors % NV) run(p.from(row, vectors / NV * NV * W), rows, vectors % NV, 1, true, ahead);
    }
  });
}

// Each panel of b stays in the first-level cache while all rows of a pass it.
void multiply_down(Index M, Index vectors, const Product& p, Lookahead* ahead) {
  alignas(64) float copy[KC * NV * W];
  // Rows far apart share a few cache sets and would evict each other, so such a panel is copied.
  const bool copied = M > MR && p.K <= KC && p.b.row * p.K > 8192 && p.b.row % 64 == 0 && p.b.row > NV * W;
  for (Index vector = 0, width; vector < vectors; vector += width) {
    width = cdiv(vectors - vector, cdiv(vectors - vector, NV));  // even panels, since a narrow one is slow
    Product panel = p.from(0, vector * W);
    if (copied) {
      for (Index k = 0; k < p.K; ++k)
        for (Index j = 0; j < NV; ++j)
          if (j < width) store(copy + (k * NV + j) * W, load(panel.b.data + k * p.b.row + j * p.b.vector));
      panel.b = {copy, NV * W, W};
    }
    split_rows(M, [&](Index first, Index rows, Index blocks) {
      run(panel.from(first, 0), rows, width, blocks, false, ahead);
    });
  }
}

}  // namespace

void multiply(Index M, Index N, Index K, Left a, Panels b, Matrix c, Addend addend, Lookahead* ahead) {
  const Index vectors = cdiv(N, W);
  if (K <= SHALLOW && vectors > 2 * NV) return multiply_across(M, vectors, {K, a, b, c, addend}, ahead);
  // With a single panel nothing of a is used twice, and it is better read in long runs.
  const Index depth = K <= KC ? K : cdiv(K, cdiv(K, vectors <= NV ? 4 * KC : KC));
  for (Index k = 0; k < K; k += depth)
    multiply_down(M, vectors,
                  {min(depth, K - k), {a.data + k * a.step, a.row, a.step}, b.from(k, 0), c, k ? Addend{c} : addend},
                  ahead);
}

void multiply_panel(Index M, Index N, Index K, Left a, Panels b, Matrix c, Addend addend, Lookahead* ahead) {
  multiply_down(M, cdiv(N, W), {K, a, b, c, addend}, ahead);
}

void multiply_pairs(Index M, Index N, Index K, Left a, Panels b, Matrix c, Addend addend, float factor,
                    Lookahead* ahead) {
  const Index vectors = cdiv(N, W);
  const Product p{K, a, b, c, addend, true, factor};
  K <= SHALLOW&& vectors > 2 * NV ? multiply_across(M, vectors, p, ahead) : multiply_down(M, vectors, p, ahead);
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
