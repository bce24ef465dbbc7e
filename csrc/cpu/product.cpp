// A layer's product with a weight of any dtype, which is widened to float32 a tile at a time.
#include "bottleneck.h"
#include "kernels.h"
#include "product_by_panels.h"

namespace pk::PK_ISA {
namespace {

constexpr Index DEPTH = W == 16 ? 128 : 256;  // a panel this deep stays in the first-level cache
constexpr Index SLAB = 192;                   // columns of widened weight that stay in the second
constexpr Index RUN = 96;                     // rows of `a` that stay there with them
constexpr Index TALLEST = 1536;               // rows that share one widening of the weight

// Dot products of ROWS rows with three of the weight's, which is read once, and where it lies if it is dense.
template <Index ROWS>
void dot_products(const LayerProduct& p, int threads) {
  constexpr Index STRIPE = 48;
  const Scratch memory(p.M, p.K);
  const Matrix a = memory;
  load_rows(rows_of(p.a), p.M, p.K, a);
  const LayerWeight source(p);
  const Rows c = rows_of(p.c);
  parallel_for(threads, cdiv(p.N, STRIPE), [&](Index task) {
    const Scratch unpacked(3, p.K, !source.is_dense());
    const Index n = task * STRIPE, width = min(STRIPE, p.N - n), K = p.K;
    alignas(64) float results[DECODING * STRIPE];
    const Matrix to{results, STRIPE};
    p.adds ? load_rows(c.from(0, n), p.M, width, to) : fill_zero(to, p.M, width);
    if (p.bias.data) {
      alignas(64) float bias[STRIPE];
      load_rows(rows_of(p.bias).from(0, n), 1, width, {bias, 0});
      for (Index i = 0; i < p.M; ++i) add_rows({bias, 0}, 1, width, to.row(i));
    }
    for (Index col = 0; col < width; col += 3) {
      const Rows weight = source.tile(n + col, 0, min(3, width - col), K, Matrix(unpacked).as_rows());
      with_type(weight.dtype, [&](auto type) {
        constexpr Index size = sizeof(typename decltype(type)::Raw) / W;
        for (Index row = 0; row < p.M; row += ROWS) {
          const char* w[3];
          const float* x[ROWS];
          for (Index j = 0; j < 3; ++j) w[j] = weight.row(min(j, width - col - 1));
          for (Index i = 0; i < ROWS; ++i) x[i] = a.row(min(row + i, p.M - 1));
          Vec sums[ROWS][3] = {};
          // The next three rows; past the end it is harmless.
          const uintptr_t next = source.is_dense() ? 3 * weight.stride * size : 0;
          auto step = [&](Index k, Index end) __attribute__((always_inline)) {
            Vec values[3];
#pragma GCC unroll 3
            for (Index j = 0; j < 3; ++j) {
              values[j] = read(type, w[j], k, end);
              __builtin_prefetch((const char*)(uintptr_t(w[j]) + next + k * size));
            }
#pragma GCC unroll 4
            for (Index i = 0; i < ROWS; ++i)
#pragma GCC unroll 3
              for (Index j = 0; j < 3; ++j) sums[i][j] += load(x[i] + k) * values[j];
          };
          Index k = 0;
          for (; k + W <= K; k += W) step(k, k + W);
          if (k < K) step(k, K);
#pragma GCC unroll 4
          for (Index i = 0; i < ROWS; ++i)
#pragma GCC unroll 3
            for (Index j = 0; j < 3; ++j)
              if (row + i < p.M && col + j < width) to.row(row + i)[col + j] += sum(sums[i][j]);
        }
      });
    }
    store_rows(to, p.M, width, c.from(0, n));
  });
}

}  // namespace

void unpack_weight(const LayerProduct& p, Index first, int threads) {
  const LayerWeight weight(p);
  parallel(threads, p.M, [&](Tasks& tasks) {
    const Scratch row(1, p.N);
    for (Index i; tasks.next(i);) weight.load(first + i, 0, 1, p.N, row), store_rows(row, 1, p.N, rows_of(p.c).from(i));
  });
}

void product(const LayerProduct& p, int threads) {
  if constexpr (W > 4)
    if (p.multiplier == Multiplier::int16) return product_in_int16(p, threads);
  if (p.turned && p.M <= DECODING) return (p.M == 1 ? dot_products<1> : dot_products<4>)(p, threads);
  if (product_by_panels(p, threads)) return;
  const Index slab = round_up(cdiv(p.N, round_up(cdiv(p.N, SLAB), threads)), 16), slabs = cdiv(p.N, slab);
  const Index height = cdiv(p.M, cdiv(p.M, TALLEST)), step = round_up(cdiv(p.K, cdiv(p.K, DEPTH)), W);
  const Rows a = rows_of(p.a), c = rows_of(p.c);
  const LayerWeight weight(p);
  const bool direct = c.usable_in_place(p.N);
  parallel(threads, slabs * cdiv(p.M, height), [&](Tasks& tasks) {
    const Buffer packed(step * slab), bias(p.bias.data ? slab : 0);
    const Scratch left(min(RUN, p.M), step), sums(height, slab, !direct);
    const Scratch unpacked(p.turned ? slab : step, p.turned ? step : slab, !weight.is_dense());
    const Rows spare = Matrix(unpacked).as_rows();
    for (Index task; tasks.next(task);) {
      const Index n = task % slabs * slab, width = min(slab, p.N - n);
      const Index begin = task / slabs * height, rows = min(height, p.M - begin);
      const Matrix to = direct ? Matrix{(float*)c.from(begin, n).data, c.stride} : Matrix(sums);
      if (p.adds && !direct) load_rows(c.from(begin, n), rows, width, to);
      if (bias) load_rows(rows_of(p.bias).from(0, n), 1, width, {bias, 0});
      for (Index k = 0; k < p.K; k += step) {
        const Index depth = min(step, p.K - k);
        const Panels tile = Panels::packed(packed, depth);
        p.turned ? pack_transposed(weight.tile(n, k, width, depth, spare), width, depth, tile)
                 : pack(weight.tile(k, n, depth, width, spare), depth, width, tile);
        for (Index first = 0; first < rows; first += RUN) {
          const Index count = min(RUN, rows - first), next = min(step, p.K - k - depth);
          Lookahead ahead;
          if (first + RUN < rows) ahead.add(a.from(begin + first + RUN, k), min(RUN, rows - first - RUN), depth);
          if (first + RUN >= rows)
            p.turned ? weight.expect(ahead, n, k + depth, width, next)
                     : weight.expect(ahead, k + depth, n, next, width);
          load_rows(a.from(begin + first, k), count, depth, left);
          multiply(count, width, depth, Matrix(left), tile, to.from(first),
                   {k || p.adds ? to.from(first) : Matrix{}, k ? nullptr : (float*)bias}, &ahead);
        }
      }
      if (!direct) store_rows(to, rows, width, c.from(begin, n));
    }
  });
}

}  // namespace pk::PK_ISA
