// Attention forward: an online softmax over the prefix's tiles, then the keys'.
#include "attention_task.h"
#include "kernels.h"

namespace pk::PK_ISA {
namespace {

class Forward : AttentionTask {
 public:
  explicit Forward(const Attention& call)
      : AttentionTask(call, 256),
        k_memory_(columns * a.D),
        v_memory_((decoding ? BK : columns) * Dw),
        acc_memory_(BQ * stride),
        k_t_(Right::packed(k_memory_, a.D, pairs)),
        v_(Right::packed(v_memory_, columns, pairs)),
        acc_{acc_memory_, stride} {}

  void run(Index task) {
    start(task);
    for (Index n = chunk; n < a.sequences; n += a.chunks) {
      enter(n);
      if (!decoding && prefix_is_new()) prepare(whole(true));
      if (!decoding) prepare(whole(false));
      for_each_block([&] { block(); });
    }
  }

 private:
  void prepare(Tile all) {
    pack_transposed(keys_of(all), all.count, a.D, k_t_.from(0, all.column));
    pack(values_of(all), all.count, a.D, v_.from(all.column, 0));
  }

  void block() {
    float prefix_max[BQ], prefix_sum[BQ];
    expect_block(a.out);
    expect_next_block(a.q);
    if (is_last_block()) expect_keys(a.k, sequence + a.chunks), expect_keys(a.v, sequence + a.chunks);
    fresh_ = true;
    for (Index i = 0; i < rows; ++i) max_[i] = -1e30f, sum_[i] = 0;  // finite, so hidden tiles give 0, not NaN
    for_each_tile(true, [&](Tile tile) { attend(tile); });
    for (Index i = 0; i < rows; ++i) prefix_max[i] = max_[i], prefix_sum[i] = sum_[i];
    for_each_tile(false, [&](Tile tile) { attend(tile); });

    if (fresh_) fill_zero(acc_, rows, Dw);
    for_each_row(a.out, [&](Index i, auto type, char* row) {
      store_row(type, acc_.row(i), a.D, row, sum_[i] == 0 ? 0 : a.dropout.rescale / sum_[i]);
    });
    for (Index i = 0; i < rows; ++i) {
      const bool blind = sum_[i] == 0;
      const Index stat = queries[i].stat;
      a.lse[stat] = blind ? INF : max_[i] + __builtin_log2f(sum_[i]);
      if (a.gate) a.gate[stat] = blind ? 0 : prefix_sum[i] * __builtin_exp2f(prefix_max[i] - max_[i]) / sum_[i];
    }
  }

  void attend(Tile tile) {
    multiply_by_tile(q, a.scale * LOG2E, tile, keys_of(tile), k_t_, s);

    // Each step is a loop of its own over the rows, so that one row's latency hides behind the next rows'.
    alignas(64) float decay[BQ];
    for (Index i = 0; i < rows; ++i) {
      finish_scores(i, tile);
      decay[i] = max_[i];
      max_[i] = row_max(s.row(i), tile.count, max_[i]);
      decay[i] -= max_[i];
    }
    for (Index i = 0; i < rows; i += W) store(decay + i, exp2(read(Float32{}, (char*)decay, i, rows)));
    for (Index i = 0; i < rows; ++i) {
      sum_[i] = sum_[i] * decay[i] + (a.dropout.on ? weigh<true>(i, tile) : weigh<false>(i, tile));
      if (!fresh_) load_row(Float32{}, (char*)acc_.row(i), Dw, acc_.row(i), decay[i]);
    }

    const Right values =
        decoding ? Right{as_floats(values_of(tile), tile.count, a.D, {v_memory_, Dw}), false} : v_.from(tile.column, 0);
    multiply(rows, a.D, tile.count, s, values, acc_, {fresh_ ? Matrix{} : acc_}, &ahead);
    fresh_ = false;
  }

  static PK_INLINE float row_max(const float* row, Index n, float so_far) {
    Vec even = splat(so_far), odd = even;
    Index j = 0;
    for (; j + W < n; j += 2 * W) even = max(load(row + j), even), odd = max(load(row + j + W), odd);
    if (j < n) even = max(load(row + j), even);
    return largest(max(even, odd));
  }

  // Turns row i's scores into the weights that dropout keeps, and returns the sum of all of them.
  template <bool DROPOUT>
  PK_INLINE float weigh(Index i, Tile tile) {
    float* const row = s.row(i);
    const float* const keys = DROPOUT ? queries[i].column_keys + tile.column : nullptr;
    const uint32_t row_key = queries[i].row_key, half_threshold = a.dropout.half_threshold;
    const Vec top = splat(max_[i]);
    Vec total{};
    for (Index j = 0; j < tile.count; j += W) {
      const Vec p = exp2(load(row + j) - top);
      total += p;
      store(row + j, DROPOUT ? keep(keep_mask(row_key, keys + j, half_threshold), p) : p);
    }
    return sum(total);
  }

  Buffer k_memory_, v_memory_, acc_memory_;
  const Right k_t_;    // [D, columns]
  const Right v_;      // [columns, D]
  const Matrix acc_;   // [rows, D]
  bool fresh_ = true;  // acc_ holds nothing yet
  float max_[BQ], sum_[BQ];
};

}  // namespace

void attention_forward(const Attention& a, int threads) { run_attention<Forward>(threads, a); }

}  // namespace pk::PK_ISA
