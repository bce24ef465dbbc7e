#pragma once

#include <cstdint>
#include <cstring>

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) {
    uint32_t word;
    memcpy(&word, &x, 4);
    bits = x == x ? (word + 0x7FFF + (word >> 16 & 1)) >> 16 : 0x7FC0;
  }
  explicit operator float() const {
    const uint32_t word = uint32_t(bits) << 16;
    float x;
    memcpy(&x, &word, 4);
    return x;
  }
};
