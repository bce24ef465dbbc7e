// A layer's product with AVX-512, where the left operand needs no widening. One panel of the weight stays in the
// second-level cache, and the rows pass it where they lie.
#pragma once

#include "bottleneck.h"

namespace pk::PK_ISA {

class PanelProduct {
 public:
  static constexpr Index WIDTH = NV * W;
  static constexpr Index DEEPEST = 3072;  // elements of a panel's column
  static constexpr Index CHAIN = 128;     // terms of one running sum; in float32 a longer one rounds more than MKL's
  static constexpr Index RUN = 24;        // rows that a thread takes at a time
  static constexpr Index BAND_BYTES = 6 << 20;  // of the rows that pass every panel before the next ones do

  PanelProduct(const LayerProduct& p, bool pairs)
      : p_(p),
        pairs_(pairs),
        depth_(pairs ? p.K / 2 : p.K),
        height_(round_up(cdiv(p.M, cdiv(p.M * depth_ * 4, BAND_BYTES)), RUN)),
        panels_(cdiv(p.N, WIDTH)),
        count_(panels_ * cdiv(p.M, height_)),
        taken_(count_ * LINE) {
    for (Index task = 0; task < count_; ++task) *taken(task) = 0;
  }

  // A task is a panel for a band of rows. A thread that finds none left joins one that has begun: with so few tasks,
  // it would else wait for a tenth of the time.
  void run(int threads) const {
    parallel(threads, count_ * cdiv(height_, RUN), [&](Tasks&) {
      const Buffer packed(depth_ * WIDTH);
      for (Index task = claim(), next; task < count_; task = next) work(task, next = claim(), packed);
      for (Index task = max(count_ - 4 * threads, 0); task < count_; ++task)
        if (rows_in(task) - __atomic_load_n(taken(task), __ATOMIC_RELAXED) > 2 * RUN) work(task, count_, packed);
    });
  }

 private:
  static constexpr Index LINE = 16;  // floats

  Index claim() const { return __atomic_fetch_add(&claimed_, 1, __ATOMIC_RELAXED); }
  Index* taken(Index task) const { return reinterpret_cast<Index*>(taken_ + task * LINE); }
  Index rows_in(Index task) const { return min(height_, p_.M - task / panels_ * height_); }
  Index columns_in(Index task) const { return min(WIDTH, p_.N - task % panels_ * WIDTH); }

  Rows weight_of(Index task) const {
    const Index n = task % panels_ * WIDTH;
    return p_.turned ? rows_of(p_.weight).from(n) : rows_of(p_.weight).from(0, n);
  }

  // Two neighbours in a row of bfloat16 values as one element.
  Rows elements(Rows m) const { return pairs_ ? Rows{m.data, DType::float32, m.stride / 2} : m; }

  void pack_panel(Rows from, Index width, Panels to) const {
    if (p_.turned) return pack_transposed(elements(from), width, depth_, to);
    if (!pairs_) return pack(from, depth_, width, to);
    for (Index k = 0; k < depth_; ++k)
      for (Index j = 0; j < width; j += W) {
        const Vec even = read(BFloat16{}, from.row(2 * k), j, width),
                  odd = read(BFloat16{}, from.row(2 * k + 1), j, width);
        store(to.from(k, j).data, (Vec)((Words)even >> 16 | (Words)odd));
      }
  }

  void work(Index task, Index next, float* packed) const {
    const Index begin = task / panels_ * height_, rows = rows_in(task), n = task % panels_ * WIDTH,
                width = columns_in(task);
    if (__atomic_load_n(taken(task), __ATOMIC_RELAXED) >= rows) return;
    const Panels panel{packed, WIDTH, W};
    pack_panel(weight_of(task), width, panel);
    Lookahead ahead;
    if (next < count_)
      ahead.add(weight_of(next), p_.turned ? columns_in(next) : p_.K, p_.turned ? p_.K : columns_in(next));
    alignas(64) float results[RUN * WIDTH], bias[WIDTH];
    const Matrix sums{results, WIDTH};
    if (p_.bias.data) load_rows(rows_of(p_.bias).from(0, n), 1, width, {bias, 0});
    for (Index first; (first = __atomic_fetch_add(taken(task), RUN, __ATOMIC_RELAXED)) < rows;) {
      const Index count = min(RUN, rows - first);
      const Rows a = elements(rows_of(p_.a).from(begin + first)), c = rows_of(p_.c).from(begin + first, n);
      for (Index i = 0; i < count; ++i)
        for (Index byte = 0; byte < width * element_size(c.dtype); byte += 64) __builtin_prefetch(c.row(i) + byte, 1);
      for (Index k = 0, step = cdiv(depth_, cdiv(depth_, pairs_ ? 4 * CHAIN : CHAIN)); k < depth_; k += step)
        multiply_panel(count, width, min(step, depth_ - k), pairs_, Matrix{(float*)a.data + k, a.stride},
                       panel.from(k, 0), sums, k ? Addend{sums} : Addend{{}, p_.bias.data ? bias : nullptr}, &ahead);
      with_type(c.dtype, [&, adds = p_.adds](auto type) {
        for (Index i = 0; i < count; ++i)
          for (Index j = 0; j < width; j += W) {
            const Vec value = load(sums.row(i) + j);
            write(type, c.row(i), j, width, adds ? value + read(type, c.row(i), j, width) : value);
          }
      });
    }
  }

  const LayerProduct& p_;
  const bool pairs_;
  const Index depth_, height_, panels_, count_;
  const Buffer taken_;  // of each task's rows, on a cache line of its own
  mutable Index claimed_ = 0;
};

// False, with nothing done, where it does not apply.
inline bool product_by_panels(const LayerProduct& p, int threads) {
  const bool pairs = HAS_PAIRS && p.in_pairs && p.a.dtype == DType::bfloat16 && p.weight.dtype == p.a.dtype &&
                     (p.K | p.a.row | p.weight.row) % 2 == 0;
  if (W < 16 || !(pairs || p.a.dtype == DType::float32) || p.K > PanelProduct::DEEPEST * (pairs ? 2 : 1)) return false;
  PanelProduct(p, pairs).run(threads);
  return true;
}

}  // namespace pk::PK_ISA
