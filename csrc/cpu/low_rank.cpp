// The low-rank update. A block of rows goes through all of its products while it is in the cache.
#include "dropout.h"
#include "functions.h"
#include "gemm.h"
#include "kernels.h"
#include "tasks.h"

namespace pk::PK_ISA {
namespace {

constexpr Index SMALL_RANK = 64;

// At a small rank memory is the limit, and short blocks keep the wide rows in the cache. At a large one
// the weights do not fit there, and tall blocks pay for fetching them.
Index block_rows(const LowRank& a, Index rows) {
  const Index most = a.rank <= SMALL_RANK ? 24 : 192;
  return round_up(cdiv(rows, cdiv(rows, most)), MR);
}

// Float32 rows of a thread's own.
class Scratch {
 public:
  Scratch(Index rows, Index cols, bool needed = true)
      : memory_(needed ? rows * spread_stride(cols) : 0), stride_(spread_stride(cols)) {}
  operator Matrix() const { return {memory_, stride_}; }

 private:
  Buffer memory_;
  Index stride_;
};

// A weight [rows, cols], or its transpose, as the right operand of a product.
class Weight {
 public:
  Weight(const Tensor& weight, Index rows, Index cols, bool transposed, bool needed, int threads)
      : memory_(needed ? (transposed ? cols * round_up(rows, W) : rows * round_up(cols, W)) : 0),
        panels_(Panels::packed(memory_, transposed ? cols : rows)) {
    constexpr Index STRIPE = 64;
    parallel_for(rows * cols > 32768 ? threads : 1, needed ? cdiv(rows, STRIPE) : 0, [&](Index stripe) {
      const Index first = stripe * STRIPE, count = min(STRIPE, rows - first);
      if (transposed)
        pack_transposed(rows_of(weight).from(first), count, cols, panels_.from(0, first));
      else
        pack(rows_of(weight).from(first), count, cols, panels_.from(first, 0));
    });
  }
  operator Panels() const { return panels_; }

 private:
  Buffer memory_;
  Panels panels_;
};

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
        Vec h = load(z.row(i) + j);
        if (a.activation == Activation::relu) h = keep(~(h < 0.0f), h);
        if (a.activation == Activation::gelu) h *= normal(h).cdf;
        if (a.activation == Activation::silu) h *= sigmoid(h);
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
        Vec d_z = drop(load(d.row(i) + j) * a.scale, row_key, j);
        if (a.activation == Activation::relu) d_z = keep(~(z <= 0.0f), d_z);
        if (a.activation == Activation::gelu) d_z *= normal(z).cdf + z * normal(z).pdf;
        if (a.activation == Activation::silu) d_z *= sigmoid(z) * (1.0f + z * (1.0f - sigmoid(z)));
        store(d.row(i) + j, d_z);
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

void add_rows(Matrix from, Index rows, Index cols, float* total) {
  for (Index i = 0; i < rows; i += 4) {  // four rows at a time: fewer stores, and shorter chains of rounding
    const Index count = min(4, rows - i);
    for (Index j = 0; j < cols; j += W) {
      Vec part = load(from.row(i) + j);
      for (Index r = 1; r < count; ++r) part += load(from.row(i + r) + j);
      store(total + j, load(total + j) + part);
    }
  }
}

// A gradient that each slot sums for itself. The slots are then added in order, so results repeat exactly.
class Partial {
 public:
  Partial(const Tensor& grad, Index slots, Index rows, Index cols)
      : grad_(grad), slots_(slots), rows_(rows), cols_(cols), memory_(slots * rows, cols, grad.data) {}

  Matrix of(Index slot) const { return Matrix(memory_).from(slot * rows_); }

  void emit(bool transposed, float factor, int threads) const {
    parallel(rows_ * cols_ * slots_ > 65536 ? threads : 1, grad_.data ? cdiv(cols_, STRIPE) : 0, [&](Tasks& tasks) {
      const Scratch turned(STRIPE, rows_, transposed);
      for (Index stripe; tasks.next(stripe);) {
        const Index col = stripe * STRIPE, cols = min(STRIPE, cols_ - col);
        const Matrix total = of(0).from(0, col);
        for (Index i = 0; slots_ > 1 && i < rows_; ++i)
          add_rows({of(1).row(i) + col, rows_ * total.stride}, slots_ - 1, cols, total.row(i));
        if (transposed) {
          pack_transposed(total.as_rows(), rows_, cols, Matrix(turned));
          store_rows(turned, cols, rows_, rows_of(grad_).from(col), factor);
        } else {
          store_rows(total, rows_, cols, rows_of(grad_).from(0, col), factor);
        }
      }
    });
  }

 private:
  static constexpr Index STRIPE = 64;
  const Tensor& grad_;
  Index slots_, rows_, cols_;
  Scratch memory_;
};

}  // namespace

void low_rank_forward(const LowRank& a, const LowRankOutput& o, int threads) {
  const bool few = a.rows <= FEW_ROWS;
  const Weight down_t(a.down, a.rank, a.in, true, !few, threads), up_t(a.up, a.out, a.rank, true, !few, threads);
  const Middle middle(a);
  const Buffer down_bias(o.down_bias.data ? round_up(a.rank, W) : 0), up_bias(o.up_bias.data ? round_up(a.out, W) : 0);
  if (down_bias) load_rows(rows_of(o.down_bias), 1, a.rank, {down_bias, 0});
  if (up_bias) load_rows(rows_of(o.up_bias), 1, a.out, {up_bias, 0}, a.scale);
  const Index size = block_rows(a, cdiv(a.rows, threads));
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
        multiply(rows, a.rank, a.in, x, down_t, z, {{}, down_bias});
      }
      if (a.preact.data) store_rows(z, rows, a.hidden_width, rows_of(a.preact).from(first));
      middle.activate(z, first, rows);
      store_rows(z, rows, a.hidden_width, rows_of(a.hidden).from(first));
      store_rows(z, rows, round_up(a.rank, W), z.as_rows(), a.scale);

      const Rows out = rows_of(o.out).from(first), residual = rows_of(o.residual).from(first);
      const Matrix y = direct ? Matrix{(float*)out.data, out.stride} : y_spare;
      if (few) {
        multiply_unpacked(rows, a.out, a.rank, z, rows_of(a.up), y);
        const Scratch spare(1, a.out, !direct);
        for (Index i = 0; i < rows; ++i) {
          if (up_bias) add_rows({up_bias, 0}, 1, a.out, y.row(i));
          if (residual.data) add_rows(as_floats(residual.from(i), 1, a.out, spare), 1, a.out, y.row(i));
        }
      } else {
        multiply(rows, a.out, a.rank, z, up_t, y,
                 {residual.data ? as_floats(residual, rows, a.out, y) : Matrix{}, up_bias});
      }
      if (!direct) store_rows(y, rows, a.out, out);
    }
  });
}

void low_rank_backward(const LowRank& a, const LowRankGrads& g, int threads) {
  const bool through_hidden = g.d_x.data || g.d_down.data || g.d_down_bias.data;
  const Weight up(a.up, a.out, a.rank, false, through_hidden, threads);
  const Weight down(a.down, a.rank, a.in, false, g.d_x.data, threads);
  const Middle middle(a);
  const Index share = cdiv(a.rows, min(threads, cdiv(a.rows, 48))), slots = cdiv(a.rows, share);
  const Index size = block_rows(a, share);
  const Partial d_down(g.d_down, slots, a.rank, a.in), d_up_t(g.d_up, slots, a.rank, a.out);
  const Partial d_down_bias(g.d_down_bias, slots, 1, a.rank), d_up_bias(g.d_up_bias, slots, 1, a.out);
  const bool direct = rows_of(a.x).usable_in_place(a.in);

  parallel_for(threads, slots, [&](Index slot) {
    const Scratch x_spare(size, a.in, !direct), d_y_spare(size, a.out, !rows_of(g.d_out).usable_in_place(a.out));
    const Scratch h(size, a.hidden_width), d_z(size, a.rank), block_sum(1, max(a.rank, a.out));
    const bool turn = a.rank > SMALL_RANK;  // down its columns, a wide operand would cost a cache line a step
    const Scratch turned(a.rank, size, turn);
    const Index begin = slot * share, end = min(begin + share, a.rows);
    for (Index first = begin; first < end; first += size) {
      const Index rows = min(size, end - first);
      auto add_product = [&](const Partial& grad, Index cols, Matrix narrow, Matrix wide) {
        const Matrix total = grad.of(slot);
        if (turn) pack_transposed(narrow.as_rows(), rows, a.rank, Matrix(turned));
        multiply(a.rank, cols, rows, turn ? Left(Matrix(turned)) : transposed(narrow), wide, total,
                 {first == begin ? Matrix{} : total});
      };
      auto add_column_sums = [&](const Partial& grad, Index cols, Matrix from) {
        if (first == begin) fill_zero(grad.of(slot), 1, cols);
        fill_zero(block_sum, 1, cols);
        add_rows(from, rows, cols, Matrix(block_sum).data);
        add_rows(block_sum, 1, cols, grad.of(slot).data);
      };

      const Matrix d_y = as_floats(rows_of(g.d_out).from(first), rows, a.out, d_y_spare);
      load_rows(rows_of(a.hidden).from(first), rows, a.hidden_width, h);
      if (g.d_up_bias.data) add_column_sums(d_up_bias, a.out, d_y);
      if (through_hidden) multiply(rows, a.rank, a.out, d_y, up, d_z);
      if (g.d_up.data) add_product(d_up_t, a.out, h, d_y);
      if (!through_hidden) continue;

      if (a.preact.data) load_rows(rows_of(a.preact).from(first), rows, a.hidden_width, h);
      middle.differentiate(d_z, h, first, rows);
      if (g.d_down_bias.data) add_column_sums(d_down_bias, a.rank, d_z);
      if (g.d_down.data) add_product(d_down, a.in, d_z, as_floats(rows_of(a.x).from(first), rows, a.in, x_spare));
      if (g.d_x.data) {
        const Rows target = rows_of(g.d_x).from(first);
        const Matrix d_x = direct ? Matrix{(float*)target.data, target.stride} : x_spare;
        multiply(rows, a.in, a.rank, Matrix(d_z), down, d_x, {g.adds_x ? d_y : Matrix{}});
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
