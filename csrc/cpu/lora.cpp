// LoRA's update. A block of x's rows serves every projection while it is in the cache, and only such a block
// is ever dropped.
#include "bottleneck.h"
#include "dropout.h"
#include "kernels.h"

namespace pk::PK_ISA {
namespace {

// The dropout of one projection's input. Its rescaling is left to the rank-r side, where it costs less.
class Mask {
 public:
  Mask(const Lora& a, Index index)
      : dropout_(a.projections[index].dropout),
        cols_(a.in),
        stream_(dropout_, index),
        keys_(dropout_.on ? round_up(cols_, W) : 0) {
    if (dropout_.on) stream_.column_keys(0, cols_, keys_);
  }

  // What is kept of a block of rows: the block itself without dropout, else written to `to`.
  Matrix kept(Matrix from, Index first, Index rows, Matrix to) const {
    if (dropout_.on) apply<false>(from, first, rows, to);
    return dropout_.on ? to : from;
  }

  template <bool ADD>
  void apply(Matrix from, Index first, Index rows, Matrix to) const {
    const float* const keys = keys_;
    const uint32_t half_threshold = dropout_.half_threshold;
    for (Index i = 0, cols = cols_; i < rows; ++i) {
      const uint32_t row_key = stream_.row_key(first + i);
      float *const source = from.row(i), *const target = to.row(i);
#pragma GCC unroll 4
      for (Index j = 0; j < cols; j += W) {
        const Vec value = keep(keep_mask(row_key, keys + j, half_threshold), load(source + j));
        store(target + j, ADD ? load(target + j) + value : value);
      }
    }
  }

 private:
  const Dropout& dropout_;
  const Index cols_;
  const Stream stream_;
  Buffer keys_;
};

// What scratch memory has to hold for any of the projections.
struct Largest {
  Index out = 0, rank = 0;
  bool drops = false, converts = false;

  explicit Largest(const Lora& a) {
    for (const Projection& p : a.projections) {
      out = max(out, p.out), rank = max(rank, p.hidden_width), drops |= p.dropout.on;
      converts |= p.rank && !rows_of(p.y.data ? p.y : p.d_y).usable_in_place(p.out);
    }
  }
};

struct Forward {
  const Projection& p;
  const Mask mask;
  const Weight down_t, up_t;
  const Buffer bias;

  Forward(const Lora& a, Index index, int threads)
      : p(a.projections[index]),
        mask(a, index),
        down_t(p.down, p.rank, a.in, true, a.rows > FEW_ROWS, a.in_pairs, threads),
        up_t(p.up, p.out, p.rank, true, a.rows > FEW_ROWS, a.in_pairs, threads),
        bias(p.bias.data ? round_up(p.out, W) : 0) {
    if (bias) load_rows(rows_of(p.bias), 1, p.out, {bias, 0});
  }
};

struct Backward {
  const Projection& p;
  const Mask mask;
  const bool through_hidden;
  const Weight up, down;
  const Partial d_down, d_up_t, d_bias;

  Backward(const Lora& a, Index index, Index slots, int threads)
      : p(a.projections[index]),
        mask(a, index),
        through_hidden(p.d_y.data && (a.d_x.data || p.d_down.data)),
        up(p.up, p.out, p.rank, false, through_hidden, a.in_pairs, threads),
        down(p.down, p.rank, a.in, false, through_hidden && a.d_x.data, a.in_pairs, threads),
        d_down(p.d_down, slots, p.rank, a.in),
        d_up_t(p.d_up, slots, p.rank, p.out),
        d_bias(p.d_bias, slots, 1, p.out) {}
};

}  // namespace

void lora_forward(const Lora& a, int threads) {
  const Forward all[MAX_PROJECTIONS] = {{a, 0, threads}, {a, 1, threads}, {a, 2, threads}};
  const Largest most(a);
  const Index size = block_rows(most.rank, cdiv(a.rows, threads));

  parallel(threads, cdiv(a.rows, size), [&](Tasks& tasks) {
    const Scratch x_spare(size, a.in, !rows_of(a.x).usable_in_place(a.in)), dropped(size, a.in, most.drops);
    const Scratch y_spare(size, most.out, most.converts), h_memory(size, most.rank);
    const Matrix h = h_memory;
    for (Index task; tasks.next(task);) {
      const Index first = task * size, rows = min(size, a.rows - first);
      const Matrix x = as_floats(rows_of(a.x).from(first), rows, a.in, x_spare);
      for (const auto& [p, mask, down_t, up_t, bias] : all) {
        if (!p.rank) continue;
        const Matrix kept = mask.kept(x, first, rows, dropped);
        fill_zero(h, rows, p.hidden_width);
        if (a.rows > FEW_ROWS)
          multiply(rows, p.rank, a.in, kept, down_t, h);
        else
          multiply_unpacked(rows, p.rank, a.in, kept, rows_of(p.down), h);
        store_rows(h, rows, p.hidden_width, rows_of(p.hidden).from(first), p.dropout.rescale);
        store_rows(h, rows, p.hidden_width, h.as_rows(), p.dropout.rescale * p.scale);
        project_up(rows, p.out, p.rank, h, rows_of(p.up), up_t, bias, rows_of(p.base).from(first),
                   rows_of(p.y).from(first), y_spare);
      }
    }
  });
}

void lora_backward(const Lora& a, int threads) {
  const Index share = cdiv(a.rows, min(threads, cdiv(a.rows, 48))), slots = cdiv(a.rows, share);
  const Backward all[MAX_PROJECTIONS] = {{a, 0, slots, threads}, {a, 1, slots, threads}, {a, 2, slots, threads}};
  const Largest most(a);
  const Index size = block_rows(most.rank, share);
  const bool direct = rows_of(a.d_x).usable_in_place(a.in);
  bool reads_x = false;
  for (const Projection& p : a.projections) reads_x |= p.d_down.data != nullptr;

  parallel_for(threads, slots, [&](Index slot) {
    const Scratch x_spare(size, a.in, !rows_of(a.x).usable_in_place(a.in));
    const Scratch d_x_spare(size, a.in, !direct), wide(size, a.in, most.drops);
    const Scratch d_y_spare(size, most.out, most.converts), block_sum(1, most.out);
    const Scratch h(size, most.rank), d_h_memory(size, most.rank), turned(most.rank, size, most.rank > SMALL_RANK);
    const Buffer paired(a.in_pairs ? size / 2 * round_up(max(a.in, most.out), W) : 0);
    const Matrix d_h = d_h_memory;
    const Index begin = slot * share, end = min(begin + share, a.rows);
    for (Index first = begin; first < end; first += size) {
      const Index rows = min(size, end - first);
      const Matrix x = reads_x ? as_floats(rows_of(a.x).from(first), rows, a.in, x_spare) : Matrix{};
      const Rows target = rows_of(a.d_x).from(first);
      const Matrix d_x = direct ? Matrix{(float*)target.data, target.stride} : d_x_spare;
      const bool opens = first == begin;
      bool fresh = !a.addend.data;  // d_x holds nothing yet
      if (target.data && !fresh && !(direct && a.addend.data == a.d_x.data))
        load_rows(rows_of(a.addend).from(first), rows, a.in, d_x);
      for (const Backward& one : all) {
        const Projection& p = one.p;
        if (!p.d_y.data) continue;
        const Matrix d_y = as_floats(rows_of(p.d_y).from(first), rows, p.out, d_y_spare);
        if (p.d_bias.data) one.d_bias.add_column_sums(slot, opens, rows, d_y, block_sum);
        if (one.through_hidden) multiply(rows, p.rank, p.out, d_y, one.up, d_h);
        if (p.d_up.data) {
          load_rows(rows_of(p.hidden).from(first), rows, p.hidden_width, h);
          one.d_up_t.add_product(slot, opens, rows, h, d_y, turned, paired);
        }
        if (!one.through_hidden) continue;

        store_rows(d_h, rows, round_up(p.rank, W), d_h.as_rows(), p.dropout.rescale * p.scale);
        if (p.d_down.data)
          one.d_down.add_product(slot, opens, rows, d_h, one.mask.kept(x, first, rows, wide), turned, paired);
        if (!target.data) continue;
        if (p.dropout.on) {
          multiply(rows, a.in, p.rank, d_h, one.down, wide);
          fresh ? one.mask.apply<false>(wide, first, rows, d_x) : one.mask.apply<true>(wide, first, rows, d_x);
        } else {
          multiply(rows, a.in, p.rank, d_h, one.down, d_x, {fresh ? Matrix{} : d_x});
        }
        fresh = false;
      }
      if (target.data && fresh) fill_zero(d_x, rows, a.in);
      if (target.data && !direct) store_rows(d_x, rows, a.in, target);
    }
  });

  for (const Backward& one : all) {
    one.d_down.emit(false, 1, threads);
    one.d_up_t.emit(true, one.p.scale, threads);
    one.d_bias.emit(false, 1, threads);
  }
}

}  // namespace pk::PK_ISA
