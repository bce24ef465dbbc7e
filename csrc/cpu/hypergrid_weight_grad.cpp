// The gradients of HyperGrid's weight and gate, from one product. With m = d_y^T x over a sequence,
// d_weight is the sum of m * blocks(gate), and d_gate is the block sums of m * weight.
#include "hypergrid.h"

namespace pk::PK_ISA {
namespace {

constexpr Index PANEL = NV * W;
constexpr Index EDGE = 192;                // of a task's tile of the weight, which stays in the second-level cache
constexpr Index RUN = W == 16 ? 96 : 192;  // tokens in one product

// One vector's width of a tile: m goes into d_weight, and into one row of `sums` for each block of rows.
template <bool WEIGHT, bool GATE>
void absorb(const float* m, Index height, Index block, Matrix gates, const float* weight, float* d_weight,
            Matrix sums) {
  for (Index i = 0, j = 0; i < height; ++j) {
    const Vec gate = WEIGHT ? load(gates.row(j)) : Vec{};
    Vec even{}, odd{};
    auto take = [&](Index row, Vec& sum) __attribute__((always_inline)) {
      const Vec value = load(m + row * PANEL);
      if (WEIGHT) store(d_weight + row * W, load(d_weight + row * W) + value * gate);
      if (GATE) sum += value * load(weight + row * W);
    };
    const Index end = min(i + block, height);
    for (; i + 1 < end; i += 2) take(i, even), take(i + 1, odd);
    if (i < end) take(i++, even);
    if (GATE) store(sums.row(j), even + odd);
  }
}

PK_INLINE float total(const float* values, Index count) {
  Vec part{};
  for (Index i = 0; i < count; i += W) part += keep(lanes() < int32_t(count - i), load(values + i));
  return sum(part);
}

}  // namespace

void hypergrid_weight_grad(const HyperGrid& a, const HyperGridGrads& g, int threads) {
  const Index high = a.out / a.rows, wide = a.in / a.cols, cells = a.sequences * a.rows * a.cols;
  const Index edge = cdiv(a.out, EDGE) * cdiv(a.in, EDGE) < 2 * threads ? EDGE / 2 : EDGE;
  const Tiling down(a.out, high, edge), across(a.in, wide, edge);
  // Tiles inside one block each sum a part of its gradient. The parts are added in order, so results repeat exactly.
  const Index parts = down.parts() * across.parts();
  const Buffer other_parts(g.d_gate ? (parts - 1) * cells : 0);
  auto part = [&](Index i) { return i ? other_parts + (i - 1) * cells : g.d_gate; };
  for (Index i = 0; g.d_gate && i < parts; ++i) __builtin_memset(part(i), 0, cells * sizeof(float));
  const auto absorb_wanted = !g.d_gate         ? absorb<true, false>
                             : g.d_weight.data ? absorb<true, true>
                                               : absorb<false, true>;

  parallel(threads, down.count() * across.count(), [&](Tasks& tasks) {
    const Index padded = round_up(across.edge(), W), most_blocks = cdiv(down.edge(), high);
    const Buffer weight_memory(down.edge() * padded), d_weight_memory(down.edge() * padded), x_memory(RUN * padded);
    const Buffer m(down.edge() * PANEL);
    const Scratch d_y(RUN, down.edge()), gates(most_blocks, padded + 2 * W), sums(most_blocks, padded + W);
    fill_zero(sums, most_blocks, padded + W);
    for (Index task; tasks.next(task);) {
      const Index i = task % down.count(), row = down.first(i), height = down.length(i), blocks = cdiv(height, high);
      const Index j = task / down.count(), col = across.first(j), width = across.length(j);
      const Panels weight = Panels::packed(weight_memory, height), d_weight = Panels::packed(d_weight_memory, height);
      if (g.d_gate) pack(rows_of(a.weight).from(row, col), height, width, weight);
      if (g.d_weight.data) __builtin_memset(d_weight.data, 0, height * padded * sizeof(float));

      for_runs(a, 0, a.tokens, RUN, [&](Index sequence, Index first, Index count) {
        const Index cell = (sequence * a.rows + row / high) * a.cols;
        const Panels x = Panels::packed(x_memory, count);
        pack(rows_of(a.x).from(first, col), count, width, x);
        load_rows(rows_of(g.d_y).from(first, row), count, height, d_y);
        for (Index r = 0; g.d_weight.data && r < blocks; ++r)
          stretch(a.gate + cell + r * a.cols, 1, wide, col, width, Matrix(gates).row(r));
        for (Index panel = 0; panel < width; panel += PANEL) {
          multiply(height, min(PANEL, width - panel), count, transposed(d_y), x.from(0, panel), {m, PANEL});
          for (Index c = panel; c < min(panel + PANEL, width); c += W)
            absorb_wanted(m + (c - panel), height, high, Matrix(gates).from(0, c), weight.from(0, c).data,
                          d_weight.from(0, c).data, Matrix(sums).from(0, c));
        }
        for (Index r = 0; g.d_gate && r < blocks; ++r) {
          float* to = part(i % down.parts() * across.parts() + j % across.parts()) + cell + r * a.cols + col / wide;
          for (Index c = 0; c < width; c += wide) *to++ += total(Matrix(sums).row(r) + c, min(wide, width));
        }
      });

      if (g.d_weight.data) unpack(d_weight, height, width, rows_of(g.d_weight).from(row, col));
    }
  });

  for (Index i = 1; g.d_gate && i < parts; ++i)
    for (Index cell = 0; cell < cells; ++cell) g.d_gate[cell] += part(i)[cell];
}

}  // namespace pk::PK_ISA
