// The dropout mask of peft_kernels/backends/rng.py.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

constexpr Index PREFIX_COLUMN = 1 << 30;

template <class T>
PK_INLINE T mix(T x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

class Stream {
 public:
  Stream(const Dropout& dropout, Index stream) {
    const uint32_t low = uint32_t(dropout.seed), high = uint32_t(dropout.seed >> 32), index = uint32_t(stream);
    row_ = mix(mix(low + index) ^ high);
    col_ = mix(mix(high + index + 0x1E3779B9u) ^ low);
  }

  uint32_t row_key(Index row) const { return mix(row_ + uint32_t(row)) | 1; }

  uint32_t column_key(Index column) const { return mix(col_ + uint32_t(column)) | 1; }

  // The keys of columns [first, first + n), up to a whole vector. They travel in a buffer of floats.
  void column_keys(Index first, Index n, float* keys) const {
    for (Index j = 0; j < n; j += W) store(keys + j, (Vec)(mix((Words)lanes() + (col_ + uint32_t(first + j))) | 1));
  }

 private:
  uint32_t row_, col_;
};

PK_INLINE Ints keep_mask(uint32_t row_key, const float* column_keys, uint32_t half_threshold) {
  return (Words)load(column_keys) * row_key >= 2 * half_threshold;
}

}  // namespace pk::PK_ISA
