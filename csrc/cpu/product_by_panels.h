// A layer's product with AVX-512, where the left operand needs no widening. One panel of the weight stays in the
// second-level cache, and the rows pass it where they lie.
#pragma once

#include "bottleneck.h"
#include "layer_weight.h"

namespace pk::PK_ISA {

class PanelProduct {
 public:
  static constexpr Index WIDTH = NV * W;
  static constexpr Index CHAIN = 128;  // terms of one running sum; in float32 a longer one rounds more than MKL's
  static constexpr Index RUN = 24;     // rows that a thread takes at a time
  static constexpr Index BAND_BYTES = 6 << 20;  // of the rows that pass every panel before the next ones do

  PanelProduct(const LayerProduct& p, bool pairs)
      : p_(p),
        weight_(p),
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

  // Two neighbours in a row of bfloat16 values as one element.
  Rows elements(Rows m) const { return pairs_ ? Rows{m.data, DType::float32, m.stride / 2} : m; }

  // A 4-bit weight goes through the first-level cache, a piece at a time.
  void pack_panel(Index n, Index width, Panels to) const {
    constexpr Index PIECE = 4096;
    alignas(64) float memory[PIECE];
    const Index cols = p_.turned ? PIECE / W : WIDTH, step = weight_.is_dense() ? p_.K
                                                             : p_.turned        ? cols
                                                                                : PIECE / cols;
    const Rows spare{(char*)memory, pairs_ ? DType::bfloat16 : DType::float32, cols};
    for (Index j = 0; j < width; j += p_.turned ? W : WIDTH)
      for (Index k = 0; k < p_.K; k += step) {
        const Index depth = min(step, p_.K - k), count = min(W, width - j);
        const Panels target = to.from(pairs_ ? k / 2 : k, j);
        if (p_.turned)
          pack_transposed(elements(weight_.tile(n + j, k, count, depth, spare)), count, pairs_ ? depth / 2 : depth,
                          target);
        else
          pack_straight(weight_.tile(k, n, depth, width, spare), depth, width, target);
      }
  }

  void pack_straight(Rows from, Index depth, Index width, Panels to) const {
    if (!pairs_) return pack(from, depth, width, to);
    for (Index k = 0; k < depth / 2; ++k)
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
    pack_panel(n, width, panel);
    Lookahead ahead;
    if (const Index following = next % panels_ * WIDTH; next < count_)
      p_.turned ? weight_.expect(ahead, following, 0, columns_in(next), p_.K)
                : weight_.expect(ahead, 0, following, p_.K, columns_in(next));
    alignas(64) float results[RUN * WIDTH], bias[WIDTH];
    const Matrix sums{results, WIDTH};
    if (p_.bias.data) load_rows(rows_of(p_.bias).from(0, n), 1, width, {bias, 0});
    for (Index first; (first = __atomic_fetch_add(taken(task), RUN, __ATOMIC_RELAXED)) < rows;) {
      const Index count = min(RUN, rows - first);
      const Rows a = elements(rows_of(p_.a).from(begin + first)), c = rows_of(p_.c).from(begin + first, n);
      for (Index i = 0; i < count; ++i)
        for (Index byte = 0; byte < width * element_size(c.dtype); byte += 64) __builtin_prefetch(c.row(i) + byte, 1);
      for (Index k = 0, step = cdiv(depth_, cdiv(depth_, pairs_ ? 4 * CHAIN : CHAIN)); k < depth_; k += step) {
        const Matrix left{(float*)a.data + k, a.stride};
        const Addend addend = k ? Addend{sums} : Addend{{}, p_.bias.data ? bias : nullptr};
        if (pairs_)
          multiply_pairs(count, width, min(step, depth_ - k), left, panel.from(k, 0), sums, addend, 1, &ahead);
        else
          multiply_panel(count, width, min(step, depth_ - k), left, panel.from(k, 0), sums, addend, &ahead);
      }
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
  const LayerWeight weight_;
  const bool pairs_;
  const Index depth_, height_, panels_, count_;
  const Buffer taken_;  // of each task's rows, on a cache line of its own
  mutable Index claimed_ = 0;
};

// False, with nothing done, where it does not apply.
inline bool product_by_panels(const LayerProduct& p, int threads) {
  const bool pairs = p.multiplier == Multiplier::bfloat16;
  if (W < 16 || !(pairs || (p.a.dtype == DType::float32 && p.K <= DEEPEST_PANEL))) return false;
  PanelProduct(p, pairs).run(threads);
  return true;
}

}  // namespace pk::PK_ISA
