// Vectors of floats, and their loads and stores in every dtype.
//
// Whatever includes this is compiled once for each instruction set, into the namespace PK_ISA. It must
// use no inline function or template from the standard library: the linker keeps one copy of each, and
// might keep the AVX-512 one for everybody.
#pragma once

#if defined(__AVX2__)
#pragma GCC diagnostic push  // GCC 12 warns of its own AVX-512 intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(PK_NEON)
#include <arm_neon.h>
#endif

#include "api.h"

#define PK_INLINE inline __attribute__((always_inline))

namespace pk::PK_ISA {

#if defined(__AVX512F__)
constexpr Index W = 16;
#elif defined(__AVX2__)
constexpr Index W = 8;
#else
constexpr Index W = 4;
#endif

#if defined(__AVX512F__) || defined(PK_NEON)
constexpr Index REGISTERS = 32;
#else
constexpr Index REGISTERS = 16;
#endif

typedef float Vec __attribute__((vector_size(W * 4)));
typedef int32_t Ints __attribute__((vector_size(W * 4)));  // also a comparison's result: -1 or 0
typedef uint32_t Words __attribute__((vector_size(W * 4)));
typedef uint16_t Halves __attribute__((vector_size(W * 2)));
typedef uint8_t Bytes __attribute__((vector_size(W)));
typedef float UnalignedVec __attribute__((vector_size(W * 4), aligned(4)));

constexpr float INF = __builtin_inff();

PK_INLINE Index min(Index a, Index b) { return a < b ? a : b; }
PK_INLINE Index max(Index a, Index b) { return a > b ? a : b; }
PK_INLINE Index cdiv(Index a, Index b) { return (a + b - 1) / b; }
PK_INLINE Index round_up(Index a, Index b) { return cdiv(a, b) * b; }

PK_INLINE Vec splat(float x) { return x - Vec{}; }
// b where either is NaN.
PK_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
PK_INLINE Vec keep(Ints where, Vec x) { return (Vec)(where & (Ints)x); }
PK_INLINE Vec load(const float* p) { return *(const UnalignedVec*)p; }
PK_INLINE void store(float* p, Vec x) { *(UnalignedVec*)p = x; }

// Of a place that holds something else than a float.
PK_INLINE Vec splat_bits(const float* from) {
  uint32_t bits;
  __builtin_memcpy(&bits, from, sizeof bits);
  return (Vec)(Words{} + bits);
}

PK_INLINE Ints lanes() {
  Ints index{};
  for (int i = 0; i < W; ++i) index[i] = i;
  return index;
}

// Bit i is set where lane i is true.
PK_INLINE uint32_t bits(Ints where) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)where);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)where);
#elif defined(PK_NEON)
  return vaddvq_s32((int32x4_t)(where & Ints{1, 2, 4, 8}));
#else
  return (where[0] & 1) | (where[1] & 2) | (where[2] & 4) | (where[3] & 8);
#endif
}

template <class Combine>
PK_INLINE float reduce(Vec x, Combine combine) {
  typedef float Four __attribute__((vector_size(16)));
  Four quarters[W / 4];
  __builtin_memcpy(quarters, &x, sizeof x);
  for (int step = W / 8; step; step /= 2)
    for (int i = 0; i < step; ++i) quarters[i] = combine(quarters[i], quarters[i + step]);
  Four a = quarters[0];
  a = combine(a, Four{a[2], a[3], a[0], a[1]});
  return combine(a, Four{a[1], a[0], a[3], a[2]})[0];
}
PK_INLINE float sum(Vec x) {
#if defined(PK_NEON)
  return vaddvq_f32((float32x4_t)x);
#else
  return reduce(x, [](auto a, auto b) { return a + b; });
#endif
}
PK_INLINE float largest(Vec x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Transposes the W x W block whose rows are `r`.
PK_INLINE void transpose(Vec (&r)[W]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  Vec t[8], u[8];
  for (int i = 0; i < 8; i += 2) {
    t[i] = _mm256_unpacklo_ps(r[i], r[i + 1]);
    t[i + 1] = _mm256_unpackhi_ps(r[i], r[i + 1]);
  }
  for (int i = 0; i < 8; i += 4)
    for (int j = 0; j < 2; ++j) {
      u[i + 2 * j] = _mm256_shuffle_ps(t[i + j], t[i + j + 2], 0x44);
      u[i + 2 * j + 1] = _mm256_shuffle_ps(t[i + j], t[i + j + 2], 0xEE);
    }
  for (int i = 0; i < 4; ++i) {
    r[i] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x20);
    r[i + 4] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x31);
  }
#elif defined(PK_NEON)
  float64x2_t t[4];
  for (int i = 0; i < 4; i += 2) {
    t[i] = (float64x2_t)vtrn1q_f32((float32x4_t)r[i], (float32x4_t)r[i + 1]);
    t[i + 1] = (float64x2_t)vtrn2q_f32((float32x4_t)r[i], (float32x4_t)r[i + 1]);
  }
  for (int i = 0; i < 2; ++i) r[i] = (Vec)vtrn1q_f64(t[i], t[i + 2]), r[i + 2] = (Vec)vtrn2q_f64(t[i], t[i + 2]);
#else
  for (int round = 1; round < W; round *= 2) {  // log2(W) perfect shuffles are a transposition
    Vec t[W];
    for (int i = 0; i < W / 2; ++i) {
      const Vec a = r[i], b = r[i + W / 2];
#if defined(__AVX512F__)
      const Ints low = (lanes() >> 1) + (lanes() & 1) * 16;
      t[2 * i] = _mm512_permutex2var_ps(a, (__m512i)low, b);
      t[2 * i + 1] = _mm512_permutex2var_ps(a, (__m512i)(low + 8), b);
#else
      t[2 * i] = Vec{a[0], b[0], a[1], b[1]};
      t[2 * i + 1] = Vec{a[2], b[2], a[3], b[3]};
#endif
    }
    for (int i = 0; i < W; ++i) r[i] = t[i];
  }
#endif
}

PK_INLINE Words widen(Halves h) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)h);
#elif defined(PK_NEON)
  return (Words)vmovl_u16((uint16x4_t)h);
#else
  return __builtin_convertvector(h, Words);
#endif
}

// Of values under 2^16.
PK_INLINE Halves narrow(Words w) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)w), _mm256_extracti128_si256((__m256i)w, 1));
#else
  return __builtin_convertvector(w, Halves);
#endif
}

// Each dtype: how W elements lie in memory, and how they turn into floats and back.
struct Float32 {
  typedef Vec Raw;
  static PK_INLINE Vec decode(Raw x) { return x; }
  static PK_INLINE Raw encode(Vec x) { return x; }
};

struct BFloat16 {
  typedef Halves Raw;
  static PK_INLINE Vec decode(Raw x) { return (Vec)(widen(x) << 16); }
  static PK_INLINE Raw encode(Vec x) {
    const Words w = (Words)x, nearest_even = (w + 0x7FFF + ((w >> 16) & 1)) >> 16;
    return narrow(x == x ? nearest_even : Words{} + 0x7FC0);
  }
};

struct Float16 {
  typedef Halves Raw;
#if defined(__AVX512F__)
  static PK_INLINE Vec decode(Raw x) { return _mm512_cvtph_ps((__m256i)x); }
  static PK_INLINE Raw encode(Vec x) { return (Raw)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
  static PK_INLINE Vec decode(Raw x) { return _mm256_cvtph_ps((__m128i)x); }
  static PK_INLINE Raw encode(Vec x) { return (Raw)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(PK_NEON)
  static PK_INLINE Vec decode(Raw x) { return (Vec)vcvt_f32_f16((float16x4_t)x); }
  static PK_INLINE Raw encode(Vec x) { return (Raw)vcvt_f16_f32((float32x4_t)x); }
#else
  static PK_INLINE Vec decode(Raw x) {
    const Words size = widen(x) & 0x7FFF, sign = (widen(x) & 0x8000) << 16;
    const Words normal = (size << 13) + (112 << 23);  // the exponents' biases differ by 112
    const Words tiny = (Words)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
    return (Vec)(sign | (size < 0x400 ? tiny : size >= 0x7C00 ? normal | 0x7F800000 : normal));
  }
  static PK_INLINE Raw encode(Vec x) {
    const Words size = (Words)x & 0x7FFFFFFF, sign = ((Words)x >> 16) & 0x8000;
    const Words normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
    const Words tiny = (Words)((Vec)size + 0.5f) & 0x7FF;  // the addition rounds to multiples of 2^-24
    const Words special = x == x ? Words{} + 0x7C00 : Words{} + 0x7E00;
    return __builtin_convertvector(sign | (size < (113 << 23) ? tiny : size < (143 << 23) ? normal : special), Raw);
  }
#endif
};

// A bool mask reads as what it adds to a score.
struct Boolean {
  typedef Bytes Raw;
  static PK_INLINE Vec decode(Raw x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const Ints wide = (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x));
#else
    const Ints wide = __builtin_convertvector(x, Ints);
#endif
    return keep(wide == 0, splat(-INF));
  }
};

// Calls `body` with the type that stands for a floating dtype.
template <class Body>
PK_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::float32) return body(Float32{});
  if (dtype == DType::bfloat16) return body(BFloat16{});
  body(Float16{});
}

// Elements [i, i + W) of a row of n; those past its end are not touched, and read as zero bits.
template <class T>
PK_INLINE Vec read(T, const char* row, Index i, Index n) {
  constexpr Index size = sizeof(typename T::Raw) / W;
  if (__builtin_expect(i + W <= n, 1)) {
    typename T::Raw whole;
    __builtin_memcpy(&whole, row + i * size, sizeof whole);
    return T::decode(whole);
  }
  typename T::Raw part{};
  if (i < n) __builtin_memcpy(&part, row + i * size, (n - i) * size);
  return T::decode(part);
}

template <class T>
PK_INLINE void write(T, char* row, Index i, Index n, Vec x) {
  constexpr Index size = sizeof(typename T::Raw) / W;
  if (__builtin_expect(i + W <= n, 1)) {
    const typename T::Raw whole = T::encode(x);
    __builtin_memcpy(row + i * size, &whole, sizeof whole);
  } else {
    const typename T::Raw part = T::encode(x);
    __builtin_memcpy(row + i * size, &part, (n - i) * size);
  }
}

}  // namespace pk::PK_ISA
