// Each activation with its slope. What a caller does not use is never computed.
#pragma once

#include "functions.h"

namespace pk::PK_ISA {

struct Activated {
  Vec value, slope;
};

PK_INLINE Activated activated(Activation activation, Vec z) {
  if (activation == Activation::relu) return {keep(~(z < 0.0f), z), keep(~(z <= 0.0f), splat(1))};
  if (activation == Activation::gelu) {
    const Normal n = normal(z);
    return {z * n.cdf, n.cdf + z * n.pdf};
  }
  if (activation == Activation::silu) {
    const Vec s = sigmoid(z);
    return {z * s, s * (1.0f + z * (1.0f - s))};
  }
  if (activation == Activation::gelu_tanh) {  // (1 + tanh u) / 2 is the sigmoid of 2u
    constexpr float linear = 1.5957691216f, cubic = linear * 0.044715f;
    const Vec s = sigmoid(z * (linear + cubic * z * z));
    return {z * s, s + z * s * (1.0f - s) * (linear + 3 * cubic * z * z)};
  }
  return {z, splat(1)};
}

}  // namespace pk::PK_ISA
