// Attention backward: five products a tile. A task owns all that it writes, so results repeat exactly.
#include "attention_task.h"
#include "kernels.h"
#include "row_blocks.h"

namespace pk::PK_ISA {
namespace {

constexpr Index FEW_KEYS = 16;

class Backward : AttentionTask {
 public:
  Backward(const Attention& call, const AttentionGrads& grads)
      : AttentionTask(call, 128),
        g(grads),
        k_t_memory_(columns * a.D),
        v_t_memory_(columns * a.D),
        k_memory_(g.d_q.data ? columns * Dw : 0),
        d_k_memory_(columns * stride),
        d_v_memory_(columns * stride),
        d_out_memory_(BQ * stride),
        d_q_memory_(BQ * stride),
        d_s_memory_(BQ * s.stride),
        slope_(BK),
        paired_(pairs ? BQ * Dw : 0),
        k_t_(Right::packed(k_t_memory_, a.D, pairs)),
        v_t_(Right::packed(v_t_memory_, a.D, pairs)),
        k_(Right::packed(k_memory_, columns, pairs)),
        d_k_{d_k_memory_, stride},
        d_v_{d_v_memory_, stride},
        d_out_{d_out_memory_, stride},
        d_q_{d_q_memory_, stride},
        d_s_{d_s_memory_, s.stride} {}

  void run(Index task) {
    start(task);
    clear(whole(true));
    if (a.shared) clear_part(g.d_k), clear_part(g.d_v);
    for (Index n = chunk; n < a.sequences; n += a.chunks) {
      enter(n);
      if (prefix_is_new()) prepare(whole(true));
      prepare(whole(false));
      clear(whole(false));
      for_each_block([&] { block(); });
      const Index slot = split * (a.cu_q ? 1 : a.sequences) + batch;
      if (a.shared)
        add_to_part(d_k_, g.d_k, LN2), add_to_part(d_v_, g.d_v, 1);
      else
        emit(whole(false), rows_of(g.d_k, slot, kv_head, k_start), rows_of(g.d_v, slot, kv_head, k_start));
    }
    const Index slot = chunk * a.splits + split;
    emit(whole(true), rows_of(g.d_prefix_k, slot, kv_head), rows_of(g.d_prefix_v, slot, kv_head));
  }

 private:
  void prepare(Tile all) {
    if (g.d_q.data) pack(keys_of(all), all.count, a.D, k_.from(all.column, 0));
    if (decoding) return;
    pack_transposed(keys_of(all), all.count, a.D, k_t_.from(0, all.column));
    pack_transposed(values_of(all), all.count, a.D, v_t_.from(0, all.column));
  }

  void clear(Tile all) {
    fill_zero(d_k_.from(all.column), all.count, Dw);
    fill_zero(d_v_.from(all.column), all.count, Dw);
  }

  void emit(Tile all, Rows d_k, Rows d_v) {
    if (d_k.data) store_rows(d_k_.from(all.column), all.count, a.D, d_k, LN2);  // q carries scale * LOG2E
    if (d_v.data) store_rows(d_v_.from(all.column), all.count, a.D, d_v);
  }

  // Where sequences share keys, a task sums their gradient in a float32 part of its own.
  Matrix part_of(const Tensor& grad) const {
    return {(float*)rows_of(grad, chunk * a.splits + split, kv_head).data, grad.row};
  }

  void clear_part(const Tensor& grad) const {
    if (grad.data) fill_zero(part_of(grad), a.Sk, Dw);
  }

  void add_to_part(Matrix from, const Tensor& grad, float factor) const {
    if (!grad.data) return;
    for_each_stretch([&, part = part_of(grad)](Index first, Index place, Index count) {
      for (Index i = 0; i < count; ++i) {
        const float* const own = from.row(Lw + place + i);
        float* const sums = part.row(first + i);
        for (Index d = 0; d < Dw; d += W) store(sums + d, load(sums + d) + load(own + d) * factor);
      }
    });
  }

  void block() {
    expect_block(g.d_q);
    expect_next_block(a.q), expect_next_block(g.d_out), expect_next_block(a.out);
    if (is_last_block()) {
      expect_keys(g.d_k, sequence), expect_keys(g.d_v, sequence);
      expect_keys(a.k, sequence + a.chunks), expect_keys(a.v, sequence + a.chunks);
    }
    load_block(g.d_out, d_out_, a.dropout.rescale);
    for_each_row(a.out, [&](Index i, auto type, const char* out) {
      const Index stat = queries[i].stat;
      Vec products{};
      for (Index d = 0; d < a.D; d += W) products += load(d_out_.row(i) + d) * read(type, out, d, a.D);
      delta_[i] = sum(products) / a.dropout.rescale + (g.d_gate ? g.d_gate[stat] * a.gate[stat] : 0);
    });
    fresh_ = true;
    const Right right_q = as_right(q, rows, a.D, pairs, paired_, a.scale * LOG2E);
    const Right right_d_out = as_right(d_out_, rows, a.D, pairs, paired_ + pairs * BQ / 2 * Dw, a.dropout.rescale);
    auto each = [&](Tile tile) { differentiate(tile, right_q, right_d_out); };
    for_each_tile(true, each), for_each_tile(false, each);
    if (!g.d_q.data) return;
    if (fresh_) fill_zero(d_q_, rows, Dw);
    for_each_row(g.d_q, [&](Index i, auto type, char* row) { store_row(type, d_q_.row(i), a.D, row, a.scale); });
  }

  void differentiate(Tile tile, Right right_q, Right right_d_out) {
    const Index n = tile.count;
    const bool want_k = (tile.on_prefix ? g.d_prefix_k : g.d_k).data;
    const bool want_v = (tile.on_prefix ? g.d_prefix_v : g.d_v).data;
    const bool want_bias = !tile.on_prefix && g.d_bias.data, want_scores = want_k || want_bias || g.d_q.data;
    if (!want_scores && !want_v) return;

    multiply_by_tile(q, a.scale * LOG2E, tile, keys_of(tile), k_t_, s);
    if (want_scores)
      multiply_by_tile(d_out_, a.dropout.rescale, tile, values_of(tile), v_t_, d_s_);
    else
      fill_zero(d_s_, rows, n);
    const bool alone = a.L + k_len <= FEW_KEYS && (a.L == 0 || k_len == 0);
    for (Index i = 0; i < rows; ++i) {
      finish_scores(i, tile, slope_);
      if (alone && !g.partial) refine_delta(i, tile);
      a.dropout.on ? score_grads<true>(i, tile) : score_grads<false>(i, tile);
      float* const d_s = d_s_.row(i);
      if (want_bias) {
        char* const sums =
            rows_of(g.d_bias, chunk, queries[i].head, queries[i].position).from(0, k_start + tile.first).data;
        for (Index j = 0; j < n; j += W) write(Float32{}, sums, j, n, read(Float32{}, sums, j, n) + load(d_s + j));
      }
      for (Index j = 0; a.softcap && j < n; j += W) store(d_s + j, load(d_s + j) * load(slope_ + j));
    }

    const Matrix d_k = d_k_.from(tile.column), d_v = d_v_.from(tile.column);
    if (want_v) multiply(n, a.D, rows, transposed(s), right_d_out, d_v, {d_v}, &ahead);
    if (want_k) multiply(n, a.D, rows, transposed(d_s_), right_q, d_k, {d_k}, &ahead);
    if (g.d_q.data) multiply(rows, a.D, n, d_s_, k_.from(tile.column, 0), d_q_, {fresh_ ? Matrix{} : d_q_}, &ahead);
    fresh_ = false;
  }

  // With few keys one often takes nearly all of the weight, and the scores' gradient is then a difference of
  // near equals. Delta from the tile's own products cancels their rounding, where delta from `out` adds to it.
  void refine_delta(Index i, Tile tile) {
    const Query& query = queries[i];
    Vec weights{}, products{};
    for (Index j = 0; j < tile.count; j += W) {
      const Vec p = exp2(load(s.row(i) + j) - a.lse[query.stat]);
      const Ints kept = a.dropout.on
                            ? keep_mask(query.row_key, query.column_keys + tile.column + j, a.dropout.half_threshold)
                            : ~Ints{};
      weights += p;
      products += p * keep(kept, load(d_s_.row(i) + j));
    }
    if (sum(weights) > 0)
      delta_[i] = sum(products) / sum(weights) + (g.d_gate ? g.d_gate[query.stat] * a.gate[query.stat] : 0);
  }

  // Row i: scores become the weights that dropout keeps, and the weights' gradient becomes the scores'.
  template <bool DROPOUT>
  PK_INLINE void score_grads(Index i, Tile tile) {
    const Query& query = queries[i];
    float *const row = s.row(i), *const d_row = d_s_.row(i);
    const float* const keys = DROPOUT ? query.column_keys + tile.column : nullptr;
    const uint32_t row_key = query.row_key, half_threshold = a.dropout.half_threshold;
    const Vec lse = splat(a.lse[query.stat]);
    const Vec delta = splat(delta_[i] - (tile.on_prefix && g.d_gate ? g.d_gate[query.stat] : 0));
    for (Index j = 0; j < tile.count; j += W) {
      const Ints kept = DROPOUT ? keep_mask(row_key, keys + j, half_threshold) : ~Ints{};
      const Vec p = exp2(load(row + j) - lse);
      store(d_row + j, p * (keep(kept, load(d_row + j)) - delta));
      store(row + j, keep(kept, p));
    }
  }

  const AttentionGrads& g;
  Buffer k_t_memory_, v_t_memory_, k_memory_, d_k_memory_, d_v_memory_, d_out_memory_, d_q_memory_, d_s_memory_, slope_,
      paired_;
  const Right k_t_, v_t_;     // [D, columns]
  const Right k_;             // [columns, D]
  const Matrix d_k_, d_v_;    // [columns, D]
  const Matrix d_out_, d_q_;  // [rows, D]; d_out_ carries dropout's rescaling
  const Matrix d_s_;          // [rows, BK]
  bool fresh_ = true;         // d_q_ holds nothing yet
  float delta_[BQ];
};

// A gradient [batch, Hkv, length, D] that `count` tasks would add to. Each gets a float32 part, and the parts are
// summed in order, so results repeat exactly.
class Parts {
 public:
  Parts(const Attention& a, const Tensor& grad, Index batch, Index length, Index count, bool even_one = false)
      : a(a),
        grad_(grad),
        batch_(batch),
        length_(length),
        count_(grad.data && (count > 1 || even_one) ? count : 0),
        stride_(round_up(a.D, W)),
        memory_(count_ * batch * a.Hkv * length * stride_) {}

  // What the tasks write: the parts along the first axis, or the gradient itself where one task fills each row.
  Tensor target() const {
    if (!count_) return grad_;
    return {(char*)(float*)memory_, DType::float32, a.Hkv * length_ * stride_, length_ * stride_, stride_};
  }

  // Part p of row b of the batch is at b * batch_step + p * part_step.
  void sum(Index batch_step, Index part_step, int threads) const {
    const Tensor parts = target();
    const Index tasks = count_ ? batch_ * a.Hkv : 0;
    parallel_for(tasks * count_ * parts.head > 65536 ? threads : 1, tasks, [&](Index task) {
      const Index b = task / a.Hkv, head = task % a.Hkv;
      const Rows first = rows_of(parts, b * batch_step, head);
      const Matrix total{(float*)first.data, stride_};
      load_rows(first, length_, a.D, total);  // clears the rows' padding
      for (Index p = 1; p < count_; ++p)
        for (Index i = 0; i < length_; ++i)
          add_row(rows_of(parts, b * batch_step + p * part_step, head, i), a.D, total.row(i));
      store_rows(total, length_, a.D, rows_of(grad_, b, head));
    });
  }

 private:
  const Attention& a;
  const Tensor& grad_;
  const Index batch_, length_, count_, stride_;
  Buffer memory_;
};

}  // namespace

void attention_backward(const Attention& a, const AttentionGrads& grads, int threads) {
  const Index B = a.cu_q ? 1 : a.sequences;
  const Index prefixes = grads.d_prefix_k.batch || grads.d_prefix_v.batch ? a.sequences : 1;
  const Index sharing = a.chunks * a.splits / prefixes;
  const Index of_keys = a.shared ? a.chunks * a.splits : a.splits;
  const Parts d_k(a, grads.d_k, B, a.Sk, of_keys, a.shared), d_prefix_k(a, grads.d_prefix_k, prefixes, a.L, sharing);
  const Parts d_v(a, grads.d_v, B, a.Sk, of_keys, a.shared), d_prefix_v(a, grads.d_prefix_v, prefixes, a.L, sharing);
  AttentionGrads g = grads;
  g.d_k = d_k.target(), g.d_v = d_v.target(), g.d_prefix_k = d_prefix_k.target(), g.d_prefix_v = d_prefix_v.target();
  run_attention<Backward>(threads, a, g);
  d_k.sum(1, B, threads), d_v.sum(1, B, threads);
  d_prefix_k.sum(sharing, 1, threads), d_prefix_v.sum(sharing, 1, threads);
}

}  // namespace pk::PK_ISA
