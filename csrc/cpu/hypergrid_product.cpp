// HyperGrid's output and its input's gradient: c = a (weight * blocks(gate)), with the weight turned or not.
#include "hypergrid.h"
#include "kernels.h"

namespace pk::PK_ISA {
namespace {

constexpr Index PANEL = NV * W;
constexpr Index DEPTH = W == 16 ? 96 : 256;  // a gated panel this deep stays in the first-level cache
constexpr Index SLAB = 192;                  // columns of packed weight that stay in the second
constexpr Index RUN = 192;                   // rows of `a` that stay there with them
constexpr Index TALLEST = 2048;              // tokens that share one packing of the weight
constexpr Index SHORT = 12;                  // below this mean length, the tokens are the smaller thing to gate

// c [tokens, N] = a [tokens, K] times the gated weight as [K, N], plus a bias.
struct Product {
  const HyperGrid& call;
  Rows a, bias, c;
  bool turned;                                   // the weight is [N, K]
  Index K, N, k_block, n_block, k_step, n_step;  // a block's edges, and the gate's strides along them

  Product(const HyperGrid& call, const Tensor& a, const Tensor& bias, const Tensor& c, bool turned)
      : call(call),
        a(rows_of(a)),
        bias(rows_of(bias)),
        c(rows_of(c)),
        turned(turned),
        K(turned ? call.in : call.out),
        N(turned ? call.out : call.in),
        k_block(K / (turned ? call.cols : call.rows)),
        n_block(N / (turned ? call.rows : call.cols)),
        k_step(turned ? 1 : call.cols),
        n_step(turned ? call.cols : 1) {}

  const float* gate(Index sequence) const { return call.gate + sequence * call.rows * call.cols; }

  void pack_weight(Index k, Index depth, Index n, Index width, Panels to) const {
    if (turned)
      pack_transposed(rows_of(call.weight).from(n, k), width, depth, to);
    else
      pack(rows_of(call.weight).from(k, n), depth, width, to);
  }

  float* load_bias(Index n, Index width, Matrix to) const {
    if (!bias.data) return nullptr;
    load_rows(bias.from(0, n), 1, width, to);
    return to.data;
  }
};

// Row j of `gates` serves the j-th block that rows [k, k + depth) of the weight touch.
template <int VECTORS = NV>
PK_INLINE void gate_panel(Panels weight, Index vectors, Index k, Index depth, Index block, Matrix gates, float* to) {
  if constexpr (VECTORS > 1)
    if (vectors < VECTORS) return gate_panel<VECTORS - 1>(weight, vectors, k, depth, block, gates, to);
  const float* values = gates.data;
  for (Index i = 0, stop = block - k % block; i < depth; stop += block, values += gates.stride) {
    Vec gate[VECTORS];
    for (int j = 0; j < VECTORS; ++j) gate[j] = load(values + j * W);
    for (const Index end = min(stop, depth); i < end; ++i)
      for (int j = 0; j < VECTORS; ++j)
        store(to + i * PANEL + j * W, load(weight.data + i * W + j * weight.vector) * gate[j]);
  }
}

// The weight is packed once. Each sequence then gates it a panel at a time, on the way to the first-level cache.
void gate_weights(const Product& p, int threads) {
  const Index tokens = p.call.tokens, slab = round_up(cdiv(p.N, round_up(cdiv(p.N, SLAB), threads)), PANEL);
  const Index slabs = cdiv(p.N, slab), height = cdiv(tokens, cdiv(tokens, TALLEST));
  const Index step = round_up(cdiv(p.K, cdiv(p.K, DEPTH)), W);
  const bool direct = p.c.usable_in_place(p.N);
  parallel(threads, slabs * cdiv(tokens, height), [&](Tasks& tasks) {
    const Buffer packed(step * slab), gated(step * PANEL);
    const Scratch left(RUN, step), gates(step / p.k_block + 2, slab + 2 * W), bias_row(1, slab);
    const Scratch sums(height, slab, !direct);
    for (Index task; tasks.next(task);) {
      const Index n = task % slabs * slab, width = min(slab, p.N - n);
      const Index begin = task / slabs * height, end = min(begin + height, tokens);
      const Matrix c = direct ? Matrix{(float*)p.c.from(begin, n).data, p.c.stride} : Matrix(sums);
      const float* bias = p.load_bias(n, width, bias_row);
      for (Index k = 0; k < p.K; k += step) {
        const Index depth = min(step, p.K - k);
        const Panels weight = Panels::packed(packed, depth);
        p.pack_weight(k, depth, n, width, weight);
        for_runs(p.call, begin, end, RUN, [&](Index sequence, Index first, Index count) {
          load_rows(p.a.from(first, k), count, depth, left);
          for (Index low = k / p.k_block, j = low; j * p.k_block < k + depth; ++j)
            stretch(p.gate(sequence) + j * p.k_step, p.n_step, p.n_block, n, width, Matrix(gates).row(j - low));
          for (Index col = 0; col < width; col += PANEL) {
            const Index cols = min(PANEL, width - col);
            const Matrix to = c.from(first - begin, col);
            gate_panel(weight.from(0, col), cdiv(cols, W), k, depth, p.k_block, Matrix(gates).from(0, col), gated);
            multiply(count, cols, depth, Matrix(left), {gated, PANEL, W}, to,
                     k ? Addend{to} : Addend{{}, bias ? bias + col : nullptr});
          }
        });
      }
      if (!direct) store_rows(c, end - begin, width, p.c.from(begin, n));
    }
  });
}

// The columns of one block share a gate along K. Put on the tokens, it lets all sequences go through one product.
void gate_tokens(const Product& p, int threads) {
  constexpr Index HEIGHT = 2 * MR;
  const Tiling tiling(p.N, p.n_block, min(p.n_block, 64));
  const Index tokens = p.call.tokens;
  const bool packs = !p.turned || tokens > FEW_ROWS;
  parallel(threads, tiling.count(), [&](Tasks& tasks) {
    const Buffer packed(packs ? p.K * round_up(tiling.edge(), W) : 0), gate(p.K + 2 * W);
    const Scratch left(min(HEIGHT, tokens), p.K), sums(HEIGHT, tiling.edge()), bias_row(1, tiling.edge());
    const Panels weight = Panels::packed(packed, p.K);
    for (Index task; tasks.next(task);) {
      const Index n = tiling.first(task), width = tiling.length(task);
      float* bias = p.load_bias(n, width, bias_row);
      if (packs) p.pack_weight(0, p.K, n, width, weight);
      for (Index begin = 0; begin < tokens; begin += HEIGHT) {
        const Index rows = min(HEIGHT, tokens - begin);
        for_runs(p.call, begin, begin + rows, HEIGHT, [&](Index sequence, Index first, Index count) {
          stretch(p.gate(sequence) + n / p.n_block * p.n_step, p.k_step, p.k_block, 0, p.K, gate);
          with_type(p.a.dtype, [K = p.K, &p, &left, &gate, first, count, begin](auto type) {
            const float* values = gate;
            for (Index i = first; i < first + count; ++i) {
              const char* from = p.a.row(i);
              float* to = Matrix(left).row(i - begin);
              for (Index k = 0; k < K; k += W) store(to + k, read(type, from, k, K) * load(values + k));
            }
          });
        });
        if (!packs) {
          project_up(rows, width, p.K, left, rows_of(p.call.weight).from(n), {weight, false}, bias, {},
                     p.c.from(begin, n), sums);
          continue;
        }
        for (Index k = 0; k < p.K; k += DEPTH)  // in steps, since one long sum would gather more rounding
          multiply(rows, width, min(DEPTH, p.K - k), Matrix(left).from(0, k), weight.from(k, 0), Matrix(sums),
                   k ? Addend{sums} : Addend{{}, bias});
        store_rows(sums, rows, width, p.c.from(begin, n));
      }
    }
  });
}

void run(const Product& p, int threads) {
  const bool short_sequences = p.call.tokens < SHORT * p.call.sequences;
  (short_sequences && p.n_block >= 8 ? gate_tokens : gate_weights)(p, threads);
}

}  // namespace

void hypergrid_forward(const HyperGrid& a, const Tensor& bias, const Tensor& y, int threads) {
  run({a, a.x, bias, y, true}, threads);
}

void hypergrid_backward(const HyperGrid& a, const HyperGridGrads& g, int threads) {
  if (g.d_x.data) run({a, g.d_y, {}, g.d_x, false}, threads);
  if (g.d_weight.data || g.d_gate) hypergrid_weight_grad(a, g, threads);
}

}  // namespace pk::PK_ISA
