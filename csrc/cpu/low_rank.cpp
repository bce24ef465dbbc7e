// The low-rank update. A block of rows goes through all of its products while it is in the cache.
#include "activations.h"
#include "bottleneck.h"
#include "dropout.h"
#include "kernels.h"

namespace pk::PK_ISA {
namespace {

// The bottleneck's middle: activation and dropout, both ways.
class Middle {
 public:
  explicit Middle(const LowRank& call) : a(call), stream_(a.dropout, 0), keys_(round_up(a.rank, W)) {
    stream_.column_keys(0, a.rank, keys_);
  }

  // z becomes the hidden activations. Columns past the rank stay zero.
  void activate(Matrix z, Index first, Index rows) const {
    for (Index i = 0; i < rows; ++i) {
      const uint32_t row_key = stream_.row_key(first + i);
      for (Index j = 0; j < a.rank; j += W) {
        const Vec h = activated(a.activation, load(z.row(i) + j)).value;
        store(z.row(i) + j, drop(h, row_key, j));
      }
    }
  }

  // d becomes the gradient of z. `saved` is z, or for ReLU the hidden activations.
  void differentiate(Matrix d, Matrix saved, Index first, Index rows) const {
    for (Index i = 0; i < rows; ++i) {
      const uint32_t row_key = stream_.row_key(first + i);
      for (Index j = 0; j < a.rank; j += W) {
        const Vec z = load(saved.row(i) + j);
        const Vec d_h = drop(load(d.row(i) + j) * a.scale, row_key, j);
        const bool relu = a.activation == Activation::relu;  // it shuts out an infinite gradient too
        store(d.row(i) + j, relu ? keep(~(z <= 0.0f), d_h) : d_h * activated(a.activation, z).slope);
      }
    }
  }

 private:
  PK_INLINE Vec drop(Vec x, uint32_t row_key, Index col) const {
    return a.dropout.on ? keep(keep_mask(row_key, keys_ + col, a.dropout.half_threshold), x * a.dropout.rescale) : x;
  }

  const LowRank& a;
  const Stream stream_;
  Buffer keys_;
};

}  // namespace

void low_rank_forward(const LowRank& a, const LowRankOutput& o, int threads) {
  const bool few = a.rows <= FEW_ROWS;
  const Weight down_t(a.down, a.rank, a.in, true, !few, a.in_pairs, threads),
      up_t(a.up, a.out, a.rank, true, !few, a.in_pairs, threads);
  const Middle middle(a);
  const Buffer down_bias(o.down_bias.data ? round_up(a.rank, W) : 0), up_bias(o.up_bias.data ? round_up(a.out, W) : 0);
  if (down_bias) load_rows(rows_of(o.down_bias), 1, a.rank, {down_bias, 0});
  if (up_bias) load_rows(rows_of(o.up_bias), 1, a.out, {up_bias, 0}, a.scale);
  const Index size = block_rows(a.rank, cdiv(a.rows, threads));
  const bool direct = rows_of(o.out).usable_in_place(a.out);

  parallel(threads, cdiv(a.rows, size), [&](Tasks& tasks) {
    const Scratch x_spare(size, a.in, !rows_of(a.x).usable_in_place(a.in)), y_spare(size, a.out, !direct);
    const Scratch z_memory(size, a.hidden_width);
    const Matrix z = z_memory;
    fill_zero(z, size, a.hidden_width);
    for (Index task; tasks.next(task);) {
      const Index first = task * size, rows = min(size, a.rows - first);
      const Matrix x = as_floats(rows_of(a.x).from(first), rows, a.in, x_spare);
      if (few) {
        multiply_unpacked(rows, a.rank, a.in, x, rows_of(a.down), z);
        for (Index i = 0; down_bias && i < rows; ++i) add_rows({down_bias, 0}, 1, a.rank, z.row(i));
      } else {
        Lookahead ahead;
        ahead.add(rows_of(o.residual).from(first), rows, a.out), ahead.add(rows_of(o.out).from(first), rows, a.out);
        multiply(rows, a.rank, a.in, x, down_t, z, {{}, down_bias}, &ahead);
      }
      if (a.preact.data) store_rows(z, rows, a.hidden_width, rows_of(a.preact).from(first));
      middle.activate(z, first, rows);
      store_rows(z, rows, a.hidden_width, rows_of(a.hidden).from(first));
      store_rows(z, rows, round_up(a.rank, W), z.as_rows(), a.scale);

      project_up(rows, a.out, a.rank, z, rows_of(a.up), up_t, up_bias, rows_of(o.residual).from(first),
                 rows_of(o.out).from(first), y_spare);
    }
  });
}

void low_rank_backward(const LowRank& a, const LowRankGrads& g, int threads) {
  const bool through_hidden = g.d_x.data || g.d_down.data || g.d_down_bias.data;
  const Weight up(a.up, a.out, a.rank, false, through_hidden, a.in_pairs, threads);
  const Weight down(a.down, a.rank, a.in, false, g.d_x.data, a.in_pairs, threads);
  const Middle middle(a);
  const Index share = cdiv(a.rows, min(threads, cdiv(a.rows, 48))), slots = cdiv(a.rows, share);
  const Index size = block_rows(a.rank, share);
  const Partial d_down(g.d_down, slots, a.rank, a.in), d_up_t(g.d_up, slots, a.rank, a.out);
  const Partial d_down_bias(g.d_down_bias, slots, 1, a.rank), d_up_bias(g.d_up_bias, slots, 1, a.out);
  const bool direct = rows_of(a.x).usable_in_place(a.in);

  parallel_for(threads, slots, [&](Index slot) {
    const Scratch x_spare(size, a.in, !direct), d_y_spare(size, a.out, !rows_of(g.d_out).usable_in_place(a.out));
    const Scratch h(size, a.hidden_width), d_z(size, a.rank), block_sum(1, max(a.rank, a.out));
    const Scratch turned(a.rank, size, a.rank > SMALL_RANK);
    const Buffer paired(a.in_pairs ? size / 2 * round_up(max(a.in, a.out), W) : 0);
    const Index begin = slot * share, end = min(begin + share, a.rows);
    for (Index first = begin; first < end; first += size) {
      const Index rows = min(size, end - first);
      const bool opens = first == begin;
      const Matrix d_y = as_floats(rows_of(g.d_out).from(first), rows, a.out, d_y_spare);
      load_rows(rows_of(a.hidden).from(first), rows, a.hidden_width, h);
      if (g.d_up_bias.data) d_up_bias.add_column_sums(slot, opens, rows, d_y, block_sum);
      Lookahead ahead;
      if (g.d_down.data) ahead.add(rows_of(a.x).from(first), rows, a.in);
      ahead.add(rows_of(g.d_x).from(first), rows, a.in);
      ahead.add(rows_of(g.d_out).from(first + rows), min(size, end - first - rows), a.out);
      if (through_hidden) multiply(rows, a.rank, a.out, d_y, up, d_z, {}, &ahead);
      if (g.d_up.data) d_up_t.add_product(slot, opens, rows, h, d_y, turned, paired, &ahead);
      if (!through_hidden) continue;

      if (a.preact.data) load_rows(rows_of(a.preact).from(first), rows, a.hidden_width, h);
      middle.differentiate(d_z, h, first, rows);
      if (g.d_down_bias.data) d_down_bias.add_column_sums(slot, opens, rows, d_z, block_sum);
      if (g.d_down.data)
        d_down.add_product(slot, opens, rows, d_z, as_floats(rows_of(a.x).from(first), rows, a.in, x_spare), turned,
                           paired, &ahead);
      if (g.d_x.data) {
        const Rows target = rows_of(g.d_x).from(first);
        const Matrix d_x = direct ? Matrix{(float*)target.data, target.stride} : x_spare;
        multiply(rows, a.in, a.rank, Matrix(d_z), down, d_x, {g.adds_x ? d_y : Matrix{}}, &ahead);
        if (!direct) store_rows(d_x, rows, a.in, target);
      }
    }
  });

  d_down.emit(false, 1, threads);
  d_up_t.emit(true, a.scale, threads);
  d_down_bias.emit(false, 1, threads);
  d_up_bias.emit(false, a.scale, threads);
}

}  // namespace pk::PK_ISA
