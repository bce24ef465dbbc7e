// The low-rank update with another adapter for each sequence. Both directions are the same two products.
#include "activations.h"
#include "bottleneck.h"
#include "dropout.h"
#include "kernels.h"

namespace pk::PK_ISA {
namespace {

constexpr Index BLOCK = 96;    // tokens of a task
constexpr Index STRIPE = 256;  // columns of a task, for a weight's gradient

Segment segment_of(const Gathered& a, Index sequence) {
  const Index id = a.ids[sequence];
  return id >= 0 && id < a.adapters ? a.table[id] : Segment{};
}

// The mask of the input (stream 0) or of the activations (stream 1), over some columns.
class Mask {
 public:
  Mask(const Gathered& a, Index stream, Index cols) : stream_(a.dropout, stream), keys_(round_up(cols, W)) {
    if (a.dropout.on) stream_.column_keys(0, cols, keys_);
  }

  void apply(uint32_t half_threshold, Matrix m, Index token, Index rows, Index col, Index cols) const {
    for (Index i = 0; half_threshold && i < rows; ++i) {
      const uint32_t key = stream_.row_key(token + i);
      for (Index j = 0; j < cols; j += W)
        store(m.row(i) + j, keep(keep_mask(key, keys_ + col + j, half_threshold), load(m.row(i) + j)));
    }
  }

 private:
  const Stream stream_;
  Buffer keys_;
};

}  // namespace

void gathered_through(const Gathered& a, const GatheredPass& p, int threads) {
  const Index blocks = cdiv(a.length, BLOCK), size = cdiv(a.length, blocks), wide = p.backward ? p.out_width : p.width;
  const Mask input(a, 0, wide), middle(a, 1, a.hidden_width);
  parallel(threads, a.sequences * blocks, [&](Tasks& tasks) {
    const Scratch from(size, p.width), to(size, p.out_width), bias(1, p.out_width);
    const Buffer packed(size > FEW_ROWS ? p.width * a.hidden_width : 0);
    const Scratch second(a.hidden_width, p.out_width, !rows_of(p.second).usable_in_place(p.out_width));
    for (Index task; tasks.next(task);) {
      const Index sequence = task / blocks, first = task % blocks * size, rows = min(size, a.length - first);
      const Index token = sequence * a.length + first;
      const Segment s = segment_of(a, sequence);
      const Matrix h{p.hidden + token * a.hidden_width, a.hidden_width}, y = to;
      fill_zero(h, rows, a.hidden_width);
      if (!p.backward) fill_zero({p.preact + token * a.hidden_width, a.hidden_width}, rows, a.hidden_width);
      if (p.residual.data)
        load_rows(rows_of(p.residual).from(token), rows, p.out_width, y);
      else
        fill_zero(y, rows, p.out_width);
      if (s.rank) {
        if (size <= FEW_ROWS) {  // each weight is used once, and in short runs side by side it would come in slowly
          Lookahead weights;
          weights.add(rows_of(p.first).from(s.start), s.rank, p.width);
          weights.add(rows_of(p.second).from(s.start), s.rank, p.out_width);
          weights.advance(INT64_MAX);
        }
        load_rows(rows_of(p.from).from(token), rows, p.width, from);
        if (!p.backward) input.apply(s.input_threshold, from, token, rows, 0, p.width);
        const Rows weight = rows_of(p.first).from(s.start);
        if (size > FEW_ROWS) {
          pack_transposed(weight, s.rank, p.width, Panels::packed(packed, p.width));
          multiply(rows, s.rank, p.width, Matrix(from), Panels::packed(packed, p.width), h);
        } else {
          multiply_unpacked(rows, s.rank, p.width, from, weight, h);
        }
        const Index id = a.ids[sequence];
        const float* down_bias = p.down_bias ? p.down_bias + id * a.hidden_width : nullptr;
        for (Index i = 0; i < rows; ++i)
          for (Index j = 0; j < s.rank; j += W) {
            float* const z = p.preact + (token + i) * a.hidden_width + j;
            const Vec value = load(h.row(i) + j);
            if (!p.backward) store(z, down_bias ? value + load(down_bias + j) : value);
            const Activated f = activated(Activation(s.activation), load(z));
            store(h.row(i) + j, p.backward ? value * f.slope : f.value);
          }
        middle.apply(s.hidden_threshold, h, token, rows, 0, s.rank);
        if (p.up_bias.data) load_rows(rows_of(p.up_bias).from(id), 1, p.out_width, bias);
        multiply(rows, p.out_width, s.rank, h, as_floats(rows_of(p.second).from(s.start), s.rank, p.out_width, second),
                 y, {y, p.up_bias.data ? Matrix(bias).data : nullptr});
        if (p.backward) input.apply(s.input_threshold, y, token, rows, 0, p.out_width);
      }
      if (p.to.data) store_rows(y, rows, p.out_width, rows_of(p.to).from(token));
    }
  });
}

void gathered_weight_grad(const Gathered& a, const GatheredGrad& g, int threads) {
  const Index stripes = cdiv(g.width, STRIPE);
  const Mask input(a, 0, g.width);
  parallel(threads, a.adapters * stripes, [&](Tasks& tasks) {
    const Scratch right(BLOCK, STRIPE), sums(a.hidden_width, STRIPE);
    for (Index task; tasks.next(task);) {
      const Index id = task / stripes, col = task % stripes * STRIPE, cols = min(STRIPE, g.width - col);
      const Segment s = a.table[id];
      fill_zero(sums, s.rank, cols);
      for (Index sequence = 0; s.rank && sequence < a.sequences; ++sequence)
        for (Index first = 0; a.ids[sequence] == id && first < a.length; first += BLOCK) {
          const Index token = sequence * a.length + first, rows = min(BLOCK, a.length - first);
          load_rows(rows_of(g.wide).from(token, col), rows, cols, right);
          if (g.drops) input.apply(s.input_threshold, right, token, rows, col, cols);
          const Matrix thin{g.thin + token * a.hidden_width, a.hidden_width};
          multiply(s.rank, cols, rows, transposed(thin), Matrix(right), sums, {sums});
        }
      store_rows(sums, s.rank, cols, rows_of(g.grad).from(s.start, col));
    }
  });
}

}  // namespace pk::PK_ISA
