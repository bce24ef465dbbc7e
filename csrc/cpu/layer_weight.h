// Reading tiles of a layer's weight. One in 4 bits is unpacked as it is read, to the values that bitsandbytes gives.
#pragma once

#include "lookahead.h"

namespace pk::PK_ISA {

// What the 16 codes stand for in one block of a 4-bit weight.
struct CodeTable {
  Vec parts[16 / W];

  // Of W codes, two to a byte and the first in its high half.
  PK_INLINE Vec look_up(const uint8_t* codes) const {
#if defined(__AVX512F__)
    int32_t words[2];
    __builtin_memcpy(words, codes, sizeof words);
    const Words both = (Words)_mm512_mask_set1_epi32(_mm512_set1_epi32(words[0]), 0xFF00, words[1]);
    return _mm512_permutexvar_ps((__m512i)(both >> (Words)(((lanes() & 7) ^ 1) * 4)), parts[0]);
#elif defined(__AVX2__)
    uint32_t word;
    __builtin_memcpy(&word, codes, sizeof word);
    const Words index = (Words{} + word) >> Words{4, 0, 12, 8, 20, 16, 28, 24};
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(parts[0], (__m256i)index),
                            _mm256_permutevar8x32_ps(parts[1], (__m256i)index), (Vec)(index << 28));
#elif defined(PK_NEON)
    const Words index = (Words{} + uint32_t(codes[0] | codes[1] << 8)) >> Words{4, 0, 12, 8} & 15;
    const uint8x16x4_t bytes{{(uint8x16_t)parts[0], (uint8x16_t)parts[1], (uint8x16_t)parts[2], (uint8x16_t)parts[3]}};
    return (Vec)vqtbl4q_u8(bytes, (uint8x16_t)(index * 0x04040404 + 0x03020100));
#else
    const float* const values = (const float*)parts;
    return Vec{values[codes[0] >> 4], values[codes[0] & 15], values[codes[1] >> 4], values[codes[1] & 15]};
#endif
  }
};

// Rows and columns are those in memory, whether or not the product turns the weight.
class LayerWeight {
 public:
  explicit LayerWeight(const LayerProduct& p) : dense_(rows_of(p.weight)), four_(p.four_bit) {}

  bool is_dense() const { return !four_.codes; }

  // A tile where it lies, or unpacked into `spare`. That is float32, or bfloat16 for a weight in bfloat16.
  Rows tile(Index row, Index col, Index rows, Index cols, Rows spare) const {
    if (is_dense()) return dense_.from(row, col);
    if (spare.dtype == DType::bfloat16)
      unpack_rows(BFloat16{}, Truncated{}, row, col, rows, cols, spare);
    else
      with_type(dense_.dtype, [&](auto type) { unpack_rows(type, Float32{}, row, col, rows, cols, spare); });
    return spare;
  }

  void load(Index row, Index col, Index rows, Index cols, Matrix to) const {
    const Rows from = tile(row, col, rows, cols, to.as_rows());
    if (is_dense()) load_rows(from, rows, cols, to);
  }

  void expect(Lookahead& ahead, Index row, Index col, Index rows, Index cols) const {
    if (rows <= 0 || cols <= 0) return;
    if (cols == dense_.stride) cols *= rows, rows = 1;
    if (is_dense()) return ahead.add(dense_.from(row, col), rows, cols);
    ahead.add({(char*)four_.codes + (row * dense_.stride + col) / 2, DType::boolean, dense_.stride / 2}, rows,
              cdiv(cols, 2));
  }

 private:
  // For floats that bfloat16 holds exactly.
  struct Truncated {
    typedef Halves Raw;
    static PK_INLINE Raw encode(Vec x) { return narrow((Words)x >> 16); }
  };

  static PK_INLINE float scale_of(const FourBit& four, Index block) {
    if (!four.scale_codes) return four.scales[block];
    volatile float product = four.scale_values[four.scale_codes[block]] * four.scales[block >> four.scale_shift];
    return product + *four.offset;  // bitsandbytes does not fuse the two
  }

  template <class Stored>
  static PK_INLINE Vec rounded(Stored, Vec x) {
    return Stored::decode(Stored::encode(x));
  }
  static PK_INLINE Vec rounded(BFloat16, Vec x) {
    const Words w = (Words)x;
    return x == x ? (Vec)((w + 0x7FFF + (w >> 16 & 1)) & 0xFFFF0000) : splat(__builtin_nanf(""));
  }

  template <class Stored>
  static PK_INLINE CodeTable table_of(const FourBit& four, Index block) {
    CodeTable table;
    const float scale = scale_of(four, block);
    for (Index part = 0; part < 16 / W; ++part)
      table.parts[part] = rounded(Stored{}, PK_ISA::load(four.values + part * W) * scale);
    return table;
  }

  // Blocks run on through the rows' ends, so one may begin anywhere in a row.
  template <class Stored, class Out>
  void unpack_rows(Stored, Out out, Index row, Index col, Index rows, Index cols, Rows to) const {
    constexpr Index USUAL = 64, SIZE = sizeof(typename Out::Raw) / W;
    const FourBit four = four_;
    for (Index i = 0; i < rows; ++i) {
      const Index first = (row + i) * dense_.stride + col;
      const uint8_t* const codes = four.codes + first / 2;
      char* const target = to.row(i);
      Index j = 0;
      for (const Index end = first % USUAL || Index(1) << four.shift < USUAL ? 0 : cols; j + USUAL <= end; j += USUAL) {
        const CodeTable table = table_of<Stored>(four, (first + j) >> four.shift);
#pragma GCC unroll 8
        for (Index k = 0; k < USUAL; k += W)
          write(out, target + j * SIZE, k, USUAL, table.look_up(codes + (j >> 1) + k / 2));
      }
      while (j < cols) {
        const Index block = (first + j) >> four.shift, end = min(cols, ((block + 1) << four.shift) - first);
        if (first % 2 || j + W > end) {
          write(out, target, j, j + W, one_by_one<Stored>(first + j, min(W, cols - j)));
          j += W;
          continue;
        }
        const CodeTable table = table_of<Stored>(four, block);
        for (; j + W <= end; j += W) write(out, target, j, j + W, table.look_up(codes + (j >> 1)));
      }
    }
  }

  template <class Stored>
  __attribute__((noinline)) Vec one_by_one(Index first, Index count) const {
    Vec values{};
    for (Index lane = 0, at = first; lane < count; ++lane, ++at)
      values[lane] = four_.values[four_.codes[at / 2] >> (at % 2 ? 0 : 4) & 15] * scale_of(four_, at >> four_.shift);
    return rounded(Stored{}, values);
  }

  const Rows dense_;
  const FourBit& four_;
};

}  // namespace pk::PK_ISA
