// Turning blocks of floats into int16 with a scale each, for x86's multipliers of pairs.
//
// A block is scaled to a Euclidean norm just under 2^15. So every value fits, and by Cauchy and Schwarz no sum over
// two blocks reaches 2^30, however long they are. Normal values keep about 12 bits, and the largest outlier 15.
// A block that integers would serve badly is called wide. Its scale is 0, and it is left to floats.
#pragma once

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
  static constexpr float NORM = 32700;  // rounding adds up to sqrt(BLOCK) / 2
  // A block is wide if its integers' mean size is under LEAST. Zeros do not count, and none counts for more than MOST,
  // so outliers cannot hide that they have left the others only a few bits.
  static constexpr int32_t LEAST = 32, MOST = 255;

  // Infinities and NaN are out of range too.
  explicit BlockScales(Vec squares)
      : in_range_((squares > 0x1p-100f) & (squares < 0x1p100f)),
        factors(keep(in_range_, NORM / PK_X86(sqrt_ps)(squares))) {}

  static PK_INLINE Shorts sizes(Shorts values) {
    return (Shorts)PK_X86(min_epu16)(PK_X86(abs_epi16)((Register)values), PK_X86(set1_epi16)(MOST));
  }
  static PK_INLINE Ints widen_sums(Shorts sums) {
    return (Ints)PK_X86(madd_epi16)((Register)sums, PK_X86(set1_epi16)(1));
  }

  // Stores the scales, and returns a bit for each wide block. Few blocks need their values counted.
  template <class Count>
  PK_INLINE uint32_t finish(Ints sizes, Index depth, float* scales, Count count_nonzeros) const {
    Ints fits = in_range_ & (sizes >= int32_t(LEAST * depth)), empty{};
    if (bits(~fits)) {
      const Ints nonzeros = count_nonzeros();
      fits = in_range_ & (sizes >= LEAST * nonzeros), empty = nonzeros == 0;
    }
    store(scales, keep(fits, 1.0f / factors));
    return bits(~(fits | empty));
  }

 private:
  const Ints in_range_;

 public:
  const Vec factors;
};

template <class T>
PK_INLINE T sum_each(T (&vectors)[W]) {
  transpose(vectors);
  for (Index step = W / 2; step; step /= 2)
    for (Index i = 0; i < step; ++i) vectors[i] += vectors[i + step];
  return vectors[0];
}

// Each of up to W rows is a block. They get zeros up to two whole vectors, and a row of `to` their pairs.
inline uint32_t quantise_rows(Matrix from, Index rows, Index depth, Matrix to, float* scales) {
  const Index padded = round_up(depth, 2 * W);
  Vec sums[W];
  for (Index i = rows; i < W; ++i) sums[i] = Vec{};
  for (Index i = 0; i < rows; ++i) {
    float* const row = from.row(i);
    if (padded - depth >= W) store(row + padded - W, Vec{});
    Vec low{}, high{};
    for (Index k = 0; k < padded; k += 2 * W)
      low += load(row + k) * load(row + k), high += load(row + k + W) * load(row + k + W);
    sums[i] = low + high;
  }
  const BlockScales blocks(sum_each(sums));
  for (Index i = 0; i < W; ++i) {
    const float factor = blocks.factors[i];
    const float* const row = from.row(min(i, rows - 1));
    float* const target = to.row(min(i, rows - 1));
    Shorts sizes{};
    for (Index k = 0; i < rows && k < padded; k += 2 * W) {
      const Register mixed = PK_X86(packs_epi32)(PK_X86(cvtps_epi32)(load(row + k) * factor),
                                                 PK_X86(cvtps_epi32)(load(row + k + W) * factor));
#if defined(__AVX512F__)
      const Register pairs = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), mixed);
#else
      const Register pairs = _mm256_permute4x64_epi64(mixed, 0xD8);
#endif
      store(target + k / 2, (Vec)pairs);
      sizes += BlockScales::sizes((Shorts)pairs);
    }
    sums[i] = __builtin_convertvector(BlockScales::widen_sums(sizes), Vec);
  }
  return blocks.finish(__builtin_convertvector(sum_each(sums), Ints), depth, scales, [&] {
    for (Index i = 0; i < W; ++i) {
      sums[i] = Vec{};
      for (Index k = 0; i < rows && k < padded; k += W) sums[i] += keep(load(from.row(i) + k) != 0.0f, splat(1));
    }
    return __builtin_convertvector(sum_each(sums), Ints);
  });
}

// Each of W columns is a block. `to` gets a vector for every two rows.
inline uint32_t quantise_columns(Matrix from, Index depth, Matrix to, float* scales) {
  const Index padded = round_up(depth, 4);
  for (Index k = depth; k < padded; ++k) store(from.row(k), Vec{});
  Vec sums[4] = {};
  for (Index k = 0; k < padded; k += 4)
    for (Index i = 0; i < 4; ++i) sums[i] += load(from.row(k + i)) * load(from.row(k + i));
  const BlockScales blocks((sums[0] + sums[1]) + (sums[2] + sums[3]));
  Shorts sizes{};
  for (Index k = 0; k < depth; k += 2) {
    constexpr float shift = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    const Words even = (Words)(load(from.row(k)) * blocks.factors + shift);
    const Words odd = (Words)(load(from.row(k + 1)) * blocks.factors + shift);
    const Words pairs = (even & 0xFFFF) | odd << 16;
    store(to.row(k / 2), (Vec)pairs);
    sizes += BlockScales::sizes((Shorts)pairs);
  }
  return blocks.finish(BlockScales::widen_sums(sizes), depth, scales, [&] {
    Ints nonzeros{};
    for (Index k = 0; k < depth; ++k) nonzeros -= load(from.row(k)) != 0.0f;
    return nonzeros;
  });
}

}  // namespace pk::PK_ISA
