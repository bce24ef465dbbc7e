// A layer's product with a weight of any dtype, which is widened to float32 a tile at a time.
#include "bottleneck.h"
#include "kernels.h"

namespace pk::PK_ISA {
namespace {

constexpr Index DEPTH = W == 16 ? 128 : 256;  // a panel this deep stays in the first-level cache
constexpr Index SLAB = 192;                   // columns of widened weight that stay in the second
constexpr Index RUN = 96;                     // rows of `a` that stay there with them
constexpr Index TALLEST = 1536;               // rows that share one widening of the weight

}  // namespace

void product(const LayerProduct& p, int threads) {
  const Index slab = round_up(cdiv(p.N, round_up(cdiv(p.N, SLAB), threads)), NV * W), slabs = cdiv(p.N, slab);
  const Index height = cdiv(p.M, cdiv(p.M, TALLEST)), step = round_up(cdiv(p.K, cdiv(p.K, DEPTH)), W);
  const Rows a = rows_of(p.a), weight = rows_of(p.weight), c = rows_of(p.c);
  const bool direct = c.usable_in_place(p.N), packs = !p.turned || p.M > FEW_ROWS;
  parallel(threads, slabs * cdiv(p.M, height), [&](Tasks& tasks) {
    const Buffer packed(packs ? step * slab : 0);
    const Scratch left(min(RUN, p.M), packs ? step : p.K), sums(height, slab, !direct), few(FEW_ROWS, slab, !packs);
    for (Index task; tasks.next(task);) {
      const Index n = task % slabs * slab, width = min(slab, p.N - n);
      const Index begin = task / slabs * height, rows = min(height, p.M - begin);
      const Matrix to = direct ? Matrix{(float*)c.from(begin, n).data, c.stride} : Matrix(sums);
      if (p.adds && !direct) load_rows(c.from(begin, n), rows, width, to);
      if (!packs) {
        load_rows(a, rows, p.K, left);
        multiply_unpacked(rows, width, p.K, left, weight.from(n), p.adds ? Matrix(few) : to);
        for (Index i = 0; p.adds && i < rows; ++i)
          for (Index j = 0; j < width; j += W) store(to.row(i) + j, load(to.row(i) + j) + load(Matrix(few).row(i) + j));
      }
      for (Index k = 0; packs && k < p.K; k += step) {
        const Index depth = min(step, p.K - k);
        const Panels tile = Panels::packed(packed, depth);
        p.turned ? pack_transposed(weight.from(n, k), width, depth, tile) : pack(weight.from(k, n), depth, width, tile);
        for (Index first = 0; first < rows; first += RUN) {
          const Index count = min(RUN, rows - first), next = min(step, p.K - k - depth);
          Lookahead ahead;
          if (first + RUN < rows) ahead.add(a.from(begin + first + RUN, k), min(RUN, rows - first - RUN), depth);
          if (first + RUN >= rows && next)
            ahead.add(p.turned ? weight.from(n, k + depth) : weight.from(k + depth, n), p.turned ? width : next,
                      p.turned ? next : width);
          load_rows(a.from(begin + first, k), count, depth, left);
          multiply(count, width, depth, Matrix(left), tile, to.from(first), {k || p.adds ? to.from(first) : Matrix{}},
                   &ahead);
        }
      }
      if (!direct) store_rows(to, rows, width, c.from(begin, n));
    }
  });
}

}  // namespace pk::PK_ISA
