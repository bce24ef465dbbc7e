// Turning blocks of floats into int16 with a scale each, for x86's multipliers of pairs.
//
// A block is scaled until its Euclidean norm nears 2^15.5, or a value 2^14. So by Cauchy and Schwarz no sum over two
// blocks reaches 2^31, and any two values can be added. Normally distributed ones keep about 12 bits.
// A block that integers would serve badly is called wide. Its scale is 0, and it is left to floats.
#pragma once

#include "functions.h"
#include "rows.h"

namespace pk::PK_ISA {

constexpr Index BLOCK = 256;  // values that share a scale, at most

typedef int16_t Shorts __attribute__((vector_size(W * 4)));

#if defined(__AVX512F__)
#define PK_X86(name) _mm512_##name
typedef __m512i Register;
#else
#define PK_X86(name) _mm256_##name
typedef __m256i Register;
#endif

// W blocks, one to a lane.
class BlockScales {
 public:
  static constexpr float NORM = 46300, LARGEST = 16383;  // rounding adds up to sqrt(BLOCK) / 2 to a norm
  // A block is wide if its integers' mean size is under some least one. Zeros do not count, and none counts for more
  // than MOST. Activations often have long tails that do no harm, so for them the results are judged too.
  static constexpr int32_t LEAST_IN_INPUT = 16, LEAST_IN_WEIGHT = 160, MOST = 255;

  // Infinities and NaN are out of range too.
  BlockScales(Vec squares, Vec largest)
      : in_range_((squares > 0x1p-100f) & (squares < 0x1p100f)),
        factors(keep(in_range_, 1.0f / max(PK_X86(sqrt_ps)(squares) * (1 / NORM), largest * (1 / LARGEST)))) {}

  static PK_INLINE Shorts sizes(Shorts values) {
    return (Shorts)PK_X86(min_epu16)(PK_X86(abs_epi16)((Register)values), PK_X86(set1_epi16)(MOST));
  }
  static PK_INLINE Ints widen_sums(Shorts sums) {
    return (Ints)PK_X86(madd_epi16)((Register)sums, PK_X86(set1_epi16)(1));
  }

  // Stores the scales, and returns a bit for each wide block. Few blocks need their values counted.
  template <class Count>
  PK_INLINE uint32_t finish(Ints sizes, int32_t least, Index depth, float* scales, Count count_nonzeros) const {
    Ints fits = in_range_ & (sizes >= int32_t(least * depth)), empty{};
    if (bits(~fits)) {
      const Ints nonzeros = count_nonzeros();
      fits = in_range_ & (sizes >= least * nonzeros), empty = nonzeros == 0;
    }
    store(scales, keep(fits, 1.0f / factors));
    return bits(~(fits | empty));
  }

 private:
  const Ints in_range_;

 public:
  const Vec factors;
};

// Lane i gets what vector i's lanes combine to.
template <class Combine>
PK_INLINE Vec reduce_each(Vec (&vectors)[W], Combine combine) {
  transpose(vectors);
  for (Index step = W / 2; step; step /= 2)
    for (Index i = 0; i < step; ++i) vectors[i] = combine(vectors[i], vectors[i + step]);
  return vectors[0];
}

PK_INLINE Vec sum_each(Vec (&vectors)[W]) {
  return reduce_each(vectors, [](Vec a, Vec b) { return a + b; });
}

// The values [k, k + 2 W) of a row of n, sorted by whether their place is even.
struct Neighbours {
  Vec even, odd;

  template <class T>
  PK_INLINE Neighbours(T type, const char* row, Index k, Index n) {
    const Vec low = read(type, row, k, n), high = read(type, row, k + W, n);
#if defined(__AVX512F__)
    even = _mm512_permutex2var_ps(low, (Register)(lanes() * 2), high);
    odd = _mm512_permutex2var_ps(low, (Register)(lanes() * 2 + 1), high);
#else
    even = (Vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(low, high, 0x88), 0xD8);
    odd = (Vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(low, high, 0xDD), 0xD8);
#endif
  }

  PK_INLINE Neighbours(BFloat16, const char* row, Index k, Index n) {
    Words both{};
    __builtin_memcpy(&both, row + 2 * k, 2 * min(2 * W, n - k));
    even = (Vec)(both << 16), odd = (Vec)(both & 0xFFFF0000);
  }
};

PK_INLINE Shorts quantised(Vec even, Vec odd, Vec factors) {
  const Vec shift = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Words low = (Words)PK_X86(fmadd_ps)(even, factors, shift), high = (Words)PK_X86(fmadd_ps)(odd, factors, shift);
#if defined(__AVX512F__)
  return (Shorts)((low & 0xFFFF) | high << 16);
#else
  return (Shorts)_mm256_blend_epi16((Register)low, (Register)(high << 16), 0xAA);
#endif
}

// Each of up to W rows is a block. A row of `to` gets its pairs, and zeros up to a whole vector.
inline uint32_t quantise_rows(Rows from, Index rows, Index depth, int32_t least, Matrix to, float* scales) {
  uint32_t wide = 0;
  with_type(from.dtype, [&](auto type) {
    constexpr Index size = sizeof(typename decltype(type)::Raw) / W;
    auto for_each = [=](Index i, auto visit) __attribute__((always_inline)) {
      const char* const row = from.row(i);
      Index k = 0;
#pragma GCC unroll 2
      for (; k + 2 * W <= depth; k += 2 * W) visit(k, Neighbours(type, row + k * size, 0, 2 * W));
      if (k < depth) visit(k, Neighbours(type, row, k, depth));
    };
    Vec sums[W], tops[W];
    for (Index i = rows; i < W; ++i) sums[i] = tops[i] = Vec{};
    for (Index i = 0; i < rows; ++i) {
      Vec even{}, odd{}, top{};
      const uintptr_t later = uintptr_t(from.row(i)) + 4 * from.stride * size;  // past the end it is harmless
      for_each(i, [&](Index k, Neighbours x) {
        __builtin_prefetch((const char*)(later + k * size));
        even = PK_X86(fmadd_ps)(x.even, x.even, even), odd = PK_X86(fmadd_ps)(x.odd, x.odd, odd);
        top = max(max(abs(x.even), abs(x.odd)), top);
      });
      sums[i] = even + odd, tops[i] = top;
    }
    const BlockScales blocks(sum_each(sums), reduce_each(tops, [](Vec a, Vec b) { return max(a, b); }));
    for (Index i = rows; i < W; ++i) sums[i] = Vec{};
    for (Index i = 0; i < rows; ++i) {
      Shorts sizes{};
      for_each(i, [&, factors = splat(blocks.factors[i]), target = to.row(i)](Index k, Neighbours x) {
        const Shorts pairs = quantised(x.even, x.odd, factors);
        store(target + k / 2, (Vec)pairs);
        sizes += BlockScales::sizes(pairs);
      });
      sums[i] = __builtin_convertvector(BlockScales::widen_sums(sizes), Vec);
    }
    wide = blocks.finish(__builtin_convertvector(sum_each(sums), Ints), least, depth, scales, [&] {
      for (Index i = 0; i < W; ++i) sums[i] = Vec{};
      for (Index i = 0; i < rows; ++i)
        for_each(
            i, [&](Index, Neighbours x) { sums[i] += keep(x.even != 0.0f, splat(1)) + keep(x.odd != 0.0f, splat(1)); });
      return __builtin_convertvector(sum_each(sums), Ints);
    });
  });
  return wide;
}

// Each of W columns of a weight is a block. `to` gets a vector for every two rows.
inline uint32_t quantise_columns(Matrix from, Index depth, Matrix to, float* scales) {
  const Index padded = round_up(depth, 4);
  for (Index k = depth; k < padded; ++k) store(from.row(k), Vec{});
  Vec sums[4] = {}, tops[4] = {};
  for (Index k = 0; k < padded; k += 4)
    for (Index i = 0; i < 4; ++i) {
      const Vec x = load(from.row(k + i));
      sums[i] += x * x, tops[i] = max(abs(x), tops[i]);
    }
  const BlockScales blocks((sums[0] + sums[1]) + (sums[2] + sums[3]),
                           max(max(tops[0], tops[1]), max(tops[2], tops[3])));
  Shorts sizes{};
#pragma GCC unroll 2
  for (Index k = 0; k < padded; k += 2) {
    const Shorts pairs = quantised(load(from.row(k)), load(from.row(k + 1)), blocks.factors);
    store(to.row(k / 2), (Vec)pairs);
    sizes += BlockScales::sizes(pairs);
  }
  return blocks.finish(BlockScales::widen_sums(sizes), BlockScales::LEAST_IN_WEIGHT, depth, scales, [&] {
    Ints nonzeros{};
    for (Index k = 0; k < depth; ++k) nonzeros -= load(from.row(k)) != 0.0f;
    return nonzeros;
  });
}

}  // namespace pk::PK_ISA
