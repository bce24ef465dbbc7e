// Elementary functions on vectors. The polynomials are minimax fits; each comment gives the fit's error.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

constexpr float LOG2E = 1.44269504088896341f;
constexpr float LN2 = 0.693147180559945309f;

PK_INLINE Vec polynomial(Vec, float last) { return splat(last); }
template <class... Rest>
PK_INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  return polynomial(x, rest...) * x + first;
}

PK_INLINE Vec abs(Vec x) { return (Vec)((Ints)x & 0x7FFFFFFF); }

// 2^x for x below 127 (relative error 2e-9). Under 2^-100 it is 0, which keeps denormals, slow on many
// processors, out of the products that follow. NaN stays NaN.
PK_INLINE Vec exp2(Vec x) {
  constexpr float shift = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the low bits
  const Vec shifted = x + shift, fraction = x - (shifted - shift);
  const Vec power = polynomial(fraction, 1.0f, 0.693147182f, 0.240226477f, 0.0555033237f, 0.00961843692f,
                               0.00133988808f, 0.000153533721f);
  return keep(~(x < -100.0f), power * (Vec)((Words)shifted << 23));
}

PK_INLINE Vec sigmoid(Vec x) {
  const Vec decay = exp2(abs(x) * -LOG2E);
  return (x < 0.0f ? decay : splat(1)) / (1.0f + decay);
}

// Near 0 the closed form cancels, so a polynomial serves there (relative error 4e-9).
PK_INLINE Vec tanh(Vec x) {
  const Vec x2 = x * x, decay = exp2(abs(x) * (-2 * LOG2E)), closed = (1.0f - decay) / (1.0f + decay);
  const Vec near =
      x + x * x2 * polynomial(x2, -0.333332837f, 0.133314908f, -0.0537434779f, 0.0206505228f, -0.00571696833f);
  return x2 < 0.39f ? near : x < 0.0f ? -closed : closed;
}

// The standard normal's distribution function (absolute error 5e-8) and density.
struct Normal {
  Vec cdf, pdf;
};
PK_INLINE Normal normal(Vec z) {
  const Vec bell = exp2(z * z * (-0.5f * LOG2E)), t = 1.0f / (1.0f + 0.3f * abs(z));
  const Vec tail = bell * t *
                   polynomial(t, 0.121403269f, 0.0992075875f, 0.205747604f, -0.147995189f, 0.365280986f, -0.163823217f,
                              0.0201789197f);
  return {z < 0.0f ? tail : 1.0f - tail, bell * 0.398942280f};
}

}  // namespace pk::PK_ISA
