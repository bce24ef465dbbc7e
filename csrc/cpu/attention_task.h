// What the attention kernels share: walking a task's sequences, blocks of queries and tiles of keys, and
// turning a tile's products into scores. Keys run along the vectors, as they do in a mask or a bias.
#pragma once

#include "dropout.h"
#include "functions.h"
#include "pairs.h"
#include "tasks.h"

namespace pk::PK_ISA {

constexpr Index BQ = 96;         // queries in a block, at most
constexpr float HIDDEN = -6e4f;  // as in ops/prefix_attention/call.py

// The keys that a mask leaves lie in [lo, hi). Where `solid`, it leaves all of those unchanged.
struct Visible {
  Index lo, hi;
  bool solid;
};

template <class Body>
PK_INLINE void with_term_type(DType dtype, Body body) {
  if (dtype == DType::boolean) return body(Boolean{});
  with_type(dtype, body);
}

inline Visible scan_mask(Rows mask, Index n) {
  Index lo = n, hi = 0, plain = 0;
  with_term_type(mask.dtype, [&](auto type) {
    for (Index j = 0; j < n; j += W) {
      const Vec adds = read(type, mask.data, j, n);
      const uint32_t valid = (1u << min(n - j, W)) - 1, seen = ~bits(adds <= HIDDEN) & valid;
      if (!seen) continue;
      lo = min(lo, j + __builtin_ctz(seen));
      hi = j + 32 - __builtin_clz(seen);
      plain += __builtin_popcount(bits(adds == 0.0f) & valid);
    }
  });
  return {lo, hi, plain == hi - lo};
}

struct Query {
  Index head, position;  // the position counts from the start of the batch row
  Index stat;            // its place in lse and gate
  Visible visible;
  Rows mask, bias;  // its own rows of them, from its sequence's first key
  uint32_t row_key;
  const float* column_keys;
};

// Up to BK keys of the prefix or of the sequence.
struct Tile {
  bool on_prefix;
  Index first, count;
  Index column;  // in working memory, where the prefix comes first, padded to whole vectors
};

class AttentionTask {
 protected:
  AttentionTask(const Attention& call, Index tile_keys)
      : a(call),
        BK(tile_keys),
        group(a.H / a.Hkv),
        Dw(round_up(a.D, W)),
        Lw(round_up(a.L, W)),
        columns(Lw + round_up(longest_keys(a), W)),
        stride(a.D <= 64 ? Dw : spread_stride(Dw)),
        decoding(!a.shared && a.Sq * group <= FEW_ROWS * (a.cu_q ? a.sequences : 1)),
        pairs(HAS_PAIRS && a.in_pairs && !decoding),
        q_memory_(BQ * stride),
        s_memory_(BQ * spread_stride(BK)),
        column_keys_(a.dropout.on ? group * columns : 0),
        joined_memory_(a.shared ? 2 * columns * Dw : 0),
        q{q_memory_, stride},
        s{s_memory_, spread_stride(BK)} {}

  void start(Index task) {
    kv_head = task % a.Hkv;
    split = task / a.Hkv % a.splits;
    chunk = task / a.Hkv / a.splits;
  }

  void enter(Index n) {
    sequence = n;
    batch = a.cu_q ? 0 : n;
    q_start = a.cu_q ? a.cu_q[n] : 0;
    q_len = a.cu_q ? a.cu_q[n + 1] - q_start : a.Sq;
    k_start = a.cu_k ? a.cu_k[n] : 0;
    shared_ = a.shared ? a.shared[n] : 0;
    k_len = a.cu_k ? shared_ + a.cu_k[n + 1] - k_start : a.Sk;
    scanned_ = nullptr;
    for (Index g = 0; a.dropout.on && g < group; ++g) {
      const Stream stream(a.dropout, batch * a.H + kv_head * group + g);
      stream.column_keys(PREFIX_COLUMN, a.L, column_keys_ + g * columns);
      stream.column_keys(k_start, k_len, column_keys_ + g * columns + Lw);
    }
    if (shared_) join_keys();
  }

  // Calls `body(first, place, count)` for each stretch of the sequence's keys: `count` rows of k from `first` on are
  // its keys from `place` on. Its own come first, and then those that it shares, from the last back.
  template <class Body>
  void for_each_stretch(Body body) const {
    body(k_start, shared_, k_len - shared_);
    for (Index n = sequence - 1, end = shared_; end > 0; --n) {
      if (a.shared[n] >= end) continue;
      body(a.cu_k[n], a.shared[n], end - a.shared[n]);
      end = a.shared[n];
    }
  }

  // The query heads of a group share their keys, so they share blocks: a block runs by position, then head.
  template <class Body>
  void for_each_block(Body body) {
    const Index total = q_len * group;
    if (total == 0) return;
    const Index most = a.ahead < k_len ? BQ / 2 : BQ;  // shorter blocks hug a diagonal more closely
    const Index size = round_up(cdiv(total, round_up(cdiv(total, most), a.splits)), MR);
    for (Index first = split * size; first < total; first += a.splits * size) {
      rows = min(size, total - first);
      lo_ = k_len, hi_ = 0;
      for (Index i = 0; i < rows; ++i) {
        const Query& query = describe(i, first + i);
        if (query.visible.lo < query.visible.hi) lo_ = min(lo_, query.visible.lo), hi_ = max(hi_, query.visible.hi);
      }
      load_block(a.q, q, a.scale * LOG2E);
      ahead.clear();
      first_ = first, following_ = first + a.splits * size, size_ = size;
      body();
    }
  }

  // Calls `body(i, type, row)` with each query's row of a tensor.
  template <class Body>
  PK_INLINE void for_each_row(const Tensor& t, Body body) const {
    with_type(t.dtype, [&](auto type) __attribute__((always_inline)) {
      char* const first = rows_of(t, batch).data;
      const Index head = t.head * element_size(t.dtype), row = t.row * element_size(t.dtype);
      for (Index i = 0; i < rows; ++i) body(i, type, first + queries[i].head * head + queries[i].position * row);
    });
  }

  void load_block(const Tensor& t, Matrix to, float factor) const {
    for_each_row(t, [&, D = a.D](Index i, auto type, const char* row) { load_row(type, row, D, to.row(i), factor); });
  }

  // Looking ahead: to this block's rows of a tensor, to the next block's, and to a sequence's keys.
  bool is_last_block() const { return following_ >= q_len * group; }
  void expect_block(const Tensor& t) { expect_queries(t, sequence, first_); }
  void expect_next_block(const Tensor& t) {
    is_last_block() ? expect_queries(t, sequence + a.chunks, split * size_) : expect_queries(t, sequence, following_);
  }
  void expect_keys(const Tensor& t, Index n) {
    if (n >= a.sequences) return;
    const Index start = a.cu_k ? a.cu_k[n] : 0, count = a.cu_k ? a.cu_k[n + 1] - start : a.Sk;
    ahead.add(rows_of(t, a.cu_k ? 0 : n, kv_head, start), min(count, 512), a.D);
  }

  // The tiles of the prefix, or of those keys that some query of the block sees.
  template <class Body>
  void for_each_tile(bool on_prefix, Body body) {
    const Index lo = on_prefix ? 0 : lo_ / W * W, hi = on_prefix ? a.L : hi_;
    for (Index first = lo; first < hi; first += BK)
      body(Tile{on_prefix, first, min(BK, hi - first), on_prefix ? first : Lw + first});
  }

  Tile whole(bool on_prefix) const { return {on_prefix, 0, on_prefix ? a.L : k_len, on_prefix ? 0 : Lw}; }
  Rows keys_of(Tile tile) const { return of_tile(tile, a.prefix_k, a.k, 0); }
  Rows values_of(Tile tile) const { return of_tile(tile, a.prefix_v, a.v, 1); }
  Rows row_of(const Tensor& t, const Query& query) const { return rows_of(t, batch, query.head, query.position); }
  bool prefix_is_new() const { return sequence == chunk || a.prefix_k.batch || a.prefix_v.batch; }

  // to = from times the transpose of a tile's keys or values, which are `packed` unless decoding.
  // `from` was loaded with the `factor`.
  void multiply_by_tile(Matrix from, float factor, Tile tile, Rows unpacked, Right packed, Matrix to) {
    if (decoding) return multiply_unpacked(rows, tile.count, a.D, from, unpacked, to);
    multiply(rows, tile.count, a.D, from, packed.from(0, tile.column), to, {}, &ahead, factor);
  }

  // Turns row i of `s` into base-2 scores, -inf where hidden. `slope` gets the soft cap's, if wanted.
  PK_INLINE void finish_scores(Index i, Tile tile, float* slope = nullptr) const {
    const Query& query = queries[i];
    float* const row = s.row(i);
    const Index n = tile.count;
    if (a.softcap) cap(row, n, slope);
    Index lo = 0, hi = n;
    if (!tile.on_prefix) {
      if (query.bias.data) add_term(row, query.bias.from(0, tile.first), n);
      if (!query.visible.solid) add_term(row, query.mask.from(0, tile.first), n);
      lo = min(max(query.visible.lo - tile.first, 0), n);
      hi = min(max(query.visible.hi - tile.first, 0), n);
    }
    for (Index j = 0; j < lo; j += W) store(row + j, lanes() < int32_t(lo - j) ? splat(-INF) : load(row + j));
    for (Index j = hi / W * W; j < n; j += W) store(row + j, lanes() < int32_t(hi - j) ? load(row + j) : splat(-INF));
  }

  const Attention& a;
  const Index BK, group, Dw, Lw, columns, stride;
  const bool decoding;  // so few queries that keys and values are read where they lie
  const bool pairs;
  Index chunk = 0, kv_head = 0, split = 0;                                        // the task
  Index sequence = 0, batch = 0, q_start = 0, q_len = 0, k_start = 0, k_len = 0;  // its current sequence
  Index rows = 0;                                                                 // the current block
  Query queries[BQ] = {};
  Lookahead ahead;

 private:
  Buffer q_memory_, s_memory_, column_keys_, joined_memory_;

 protected:
  const Matrix q;  // [rows, D], scaled so that its products are base-2 scores
  const Matrix s;  // [rows, BK]

 private:
  static Index longest_keys(const Attention& a) {
    if (!a.cu_k) return a.Sk;
    Index longest = 0;
    for (Index n = 0; n < a.sequences; ++n)
      longest = max(longest, (a.shared ? Index(a.shared[n]) : 0) + a.cu_k[n + 1] - a.cu_k[n]);
    return longest;
  }

  // One head's keys (0) or values (1), of a sequence that shares some.
  Matrix joined(Index side) const { return {joined_memory_ + side * columns * Dw, Dw}; }

  void join_keys() {
    for_each_stretch([&](Index first, Index place, Index count) {
      load_rows(rows_of(a.k, 0, kv_head, first), count, a.D, joined(0).from(place));
      load_rows(rows_of(a.v, 0, kv_head, first), count, a.D, joined(1).from(place));
      for (Index g = 0; a.dropout.on && g < group; ++g) {
        const Stream stream(a.dropout, kv_head * group + g);
        for (Index j = 0; j < count; ++j) {
          const uint32_t key = stream.column_key(first + j);
          __builtin_memcpy(column_keys_ + g * columns + Lw + place + j, &key, sizeof key);
        }
      }
    });
  }

  Rows of_tile(Tile tile, const Tensor& prefix, const Tensor& real, Index side) const {
    if (tile.on_prefix) return rows_of(prefix, sequence, kv_head, tile.first);
    return shared_ ? joined(side).from(tile.first).as_rows() : rows_of(real, batch, kv_head, k_start + tile.first);
  }

  void expect_queries(const Tensor& t, Index n, Index first) {
    if (n >= a.sequences || (group > 1 && t.head != a.D)) return;  // a group's heads must be neighbours
    const Index start = (a.cu_q ? a.cu_q[n] : 0) + first / group, end = a.cu_q ? a.cu_q[n + 1] : a.Sq;
    ahead.add(rows_of(t, a.cu_q ? 0 : n, kv_head * group, start), min(cdiv(size_, group), end - start), group * a.D);
  }

  const Query& describe(Index slot, Index index) {
    const Index i = group == 1 ? index : index / group, g = index - i * group;
    Query& query = queries[slot];
    query.head = kv_head * group + g;
    query.position = q_start + i;
    query.stat = (batch * a.H + query.head) * a.Sq + query.position;
    query.visible = {0, k_len, true};
    if (a.bias.data) query.bias = row_of(a.bias, query).from(0, k_start);
    if (a.mask.data) {
      query.mask = row_of(a.mask, query).from(0, k_start);
      if (query.mask.data != scanned_) last_scan_ = scan_mask(query.mask, k_len);  // padding is scanned once
      scanned_ = query.mask.data;
      query.visible = last_scan_;
    }
    const Index own = i + k_len - q_len;
    query.visible.lo = max(query.visible.lo, own - a.behind);
    query.visible.hi = min(query.visible.hi, own + a.ahead + 1);
    if (a.dropout.on) {
      query.row_key = Stream(a.dropout, batch * a.H + query.head).row_key(query.position);
      query.column_keys = column_keys_ + g * columns;
    }
    return query;
  }

  void cap(float* row, Index n, float* slope) const {
    const float limit = a.softcap * LOG2E;
    for (Index j = 0; j < n; j += W) {
      const Vec t = tanh(load(row + j) / limit);
      store(row + j, t * limit);
      if (slope) store(slope + j, 1.0f - t * t);
    }
  }

  static void add_term(float* row, Rows term, Index n) {
    with_term_type(term.dtype, [&](auto type) {
      for (Index j = 0; j < n; j += W) {
        const Vec adds = read(type, term.data, j, n);
        store(row + j, adds <= HIDDEN ? splat(-INF) : load(row + j) + adds * LOG2E);
      }
    });
  }

  Index first_ = 0, following_ = 0, size_ = 0;  // where this block and the next begin, and their full size
  Index lo_ = 0, hi_ = 0;                       // the keys that some query of the block sees
  Index shared_ = 0;                            // of the sequence's k_len keys, those that earlier sequences hold
  const char* scanned_ = nullptr;
  Visible last_scan_{};
};

// Runs every task of a call on a `Kernel` of each thread's own.
template <class Kernel, class... Arguments>
void run_attention(int threads, const Attention& a, const Arguments&... arguments) {
  parallel(threads, a.chunks * a.splits * a.Hkv, [&](Tasks& tasks) {
    Index task;
    if (!tasks.next(task)) return;
    Kernel kernel(a, arguments...);
    do kernel.run(task);
    while (tasks.next(task));
  });
}

}  // namespace pk::PK_ISA
