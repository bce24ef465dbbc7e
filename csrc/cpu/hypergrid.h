// What HyperGrid's kernels share: where each sequence lies, and stretching a gate over its blocks.
#pragma once

#include "bottleneck.h"

namespace pk::PK_ISA {

// The first token of a sequence, or the end of the last one.
PK_INLINE Index start_of(const HyperGrid& a, Index sequence) {
  return a.offsets ? a.offsets[sequence] : sequence * (a.tokens / a.sequences);
}

inline Index sequence_of(const HyperGrid& a, Index token) {
  Index low = 0, high = a.sequences;  // it is in [low, high)
  while (high - low > 1) {
    const Index middle = (low + high) / 2;
    (start_of(a, middle) <= token ? low : high) = middle;
  }
  return low;
}

// Calls `body(sequence, first, count)` for runs of at most `longest` tokens of one sequence that cover [begin, end).
template <class Body>
PK_INLINE void for_runs(const HyperGrid& a, Index begin, Index end, Index longest, Body body) {
  for (Index sequence = sequence_of(a, begin); begin < end; ++sequence) {
    const Index stop = min(end, start_of(a, sequence + 1));
    while (begin < stop) {
      const Index count = cdiv(stop - begin, cdiv(stop - begin, longest));
      body(sequence, begin, count);
      begin += count;
    }
  }
}

// to[i] = values[(first + i) / block * step], for i below `count`. Up to two vectors past that are written too.
PK_INLINE void stretch(const float* values, Index step, Index block, Index first, Index count, float* to) {
  values += first / block * step;
  for (Index at = 0, stop = block - first % block; at < count; at = stop, stop += block, values += step)
    for (const Vec value = splat(*values); at < min(stop, count); at += W) store(to + at, value);
  store(to + count, Vec{});
}

// One axis of the weight, cut into tiles that each hold whole blocks or lie inside one.
class Tiling {
 public:
  Tiling(Index size, Index block, Index longest)
      : size_(size),
        span_(block <= longest ? cdiv(size / block, cdiv(size / block, longest / block)) * block : block),
        parts_(cdiv(span_, longest)),
        edge_(cdiv(span_, parts_)) {}

  Index count() const { return cdiv(size_, span_) * parts_; }
  Index parts() const { return parts_; }  // the tiles that share a block
  Index edge() const { return edge_; }
  Index first(Index tile) const { return tile / parts_ * span_ + tile % parts_ * span_ / parts_; }
  Index length(Index tile) const { return min(first(tile + 1), size_) - first(tile); }

 private:
  Index size_, span_, parts_, edge_;
};

void hypergrid_weight_grad(const HyperGrid&, const HyperGridGrads&, int threads);

}  // namespace pk::PK_ISA
