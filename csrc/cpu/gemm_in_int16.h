// One block's part of a product in integers, for as many results as stay in registers.
// Each float's place in the operands holds a pair of int16, neighbours along the sum.
//
// With VNNI one instruction multiplies pairs and adds them to a sum. AVX2 alone has few ports that multiply, so there
// Winograd's inner product trades half of the multiplications for additions:
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1.
// The last two terms belong to a row or a column, and are found once. Sums may wrap on the way, and end exact.
#pragma once

#include "gemm.h"
#include "quantise.h"

namespace pk::PK_ISA {

constexpr Index PANEL = NV * W;  // columns of a block of results
constexpr Index SLAB = 64;       // columns of a tile, which stays in the first-level cache
constexpr Index UNIT = 16;       // columns that are shared out, and judged, together
constexpr Index PAIRS = BLOCK / 2;

// Rounding the operands moves a sum by about 2^14, and one of normal values is about 2^27. Where none of a unit's
// reaches 2^24 of its largest scale, large values have met small ones, and the results would be worse than bfloat16's.
inline float least_result(const float* scales, Index width) {
  return 0x1p24f * largest(W < width ? max(load(scales), load(scales + W)) : load(scales));
}

constexpr Index rows_in_registers(bool vnni) { return vnni ? MR : 4; }

struct BlockProduct {
  Index pairs;                          // an even number
  const float *a, *a_scales, *a_terms;  // rows are PAIRS apart
  const float *b, *b_scales, *b_terms;  // rows are PANEL apart
  float* sums;                          // rows are SLAB apart
  const float* next;                    // this call's share of the next rows of `a`, to fetch
  uint8_t* redo;  // for each row. From bit `unit` on, one is set for each UNIT columns that were left to floats
  Index unit;
  const float* least;  // result of each unit in the tile

  PK_INLINE BlockProduct next_panel(Index rows) const {
    return {pairs,
            a,
            a_scales,
            a_terms,
            b + PANEL * PAIRS,
            b_scales + PANEL,
            b_terms + PANEL,
            sums + PANEL,
            next + rows * PAIRS * PANEL / SLAB,
            redo,
            unit + PANEL / UNIT,
            least};
  }
};

PK_INLINE Words multiply_pairs(Vec a, Vec b) { return (Words)PK_X86(madd_epi16)((Register)a, (Register)b); }

// Winograd's own term of a row, which has zeros up to a whole vector; and those of W columns.
inline uint32_t term_of_row(const float* row, Index pairs) {
  Words sums{};
  for (Index k = 0; k < pairs; k += W)
    sums += multiply_pairs(load(row + k), (Vec)PK_X86(srli_epi64)((Register)load(row + k), 32));
  uint32_t total = 0;
  for (Index lane = 0; lane < W; lane += 2) total += sums[lane];
  return total;
}

inline Words terms_of_columns(Matrix from, Index pairs) {
  Words sums{};
  for (Index k = 0; k < pairs; k += 2) sums += multiply_pairs(load(from.row(k)), load(from.row(k + 1)));
  return sums;
}

// Written out, so that no other code is compiled for processors that have it.
PK_INLINE void add_with_vnni(Words& sum, Vec a, Vec b) {
  if constexpr (W == 16)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else if constexpr (HAS_AVX_VNNI)
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

// Two pairs of a row, for one or two vectors of columns. Written out, since there is not a register to spare.
template <int VECTORS>
PK_INLINE void add_as_winograd(Words (&sums)[VECTORS], const float* a, const Vec (&b)[2][VECTORS]) {
  if constexpr (W == 8 && VECTORS == 2) {
    asm("vpbroadcastd %2, %%ymm14\n\t"
        "vpbroadcastd %3, %%ymm15\n\t"
        "vpaddw %5, %%ymm14, %%ymm12\n\t"
        "vpaddw %4, %%ymm15, %%ymm13\n\t"
        "vpaddw %7, %%ymm14, %%ymm14\n\t"
        "vpaddw %6, %%ymm15, %%ymm15\n\t"
        "vpmaddwd %%ymm12, %%ymm13, %%ymm12\n\t"
        "vpmaddwd %%ymm14, %%ymm15, %%ymm14\n\t"
        "vpaddd %%ymm12, %0, %0\n\t"
        "vpaddd %%ymm14, %1, %1"
        : "+x"(sums[0]), "+x"(sums[1])
        : "m"(a[0]), "m"(a[1]), "x"(b[0][0]), "x"(b[1][0]), "x"(b[0][1]), "x"(b[1][1])
        : "xmm12", "xmm13", "xmm14", "xmm15");
  } else {
    sums[0] += multiply_pairs((Vec)PK_X86(add_epi16)((Register)splat_bits(a), (Register)b[1][0]),
                              (Vec)PK_X86(add_epi16)((Register)splat_bits(a + 1), (Register)b[0][0]));
  }
}

template <int ROWS, int VECTORS, bool VNNI>
void block_kernel(const BlockProduct& p) {
  Words acc[ROWS][VECTORS];
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; ++j)
      acc[i][j] = VNNI ? Words{} : -(Words)splat_bits(p.a_terms + i) - (Words)load(p.b_terms + j * W);
  const float *left = p.a, *right = p.b, *next = p.next;
  for (const float* const end = left + p.pairs; left < end; left += 2, right += 2 * PANEL) {
    __builtin_prefetch(next);
    next += rows_in_registers(VNNI) * 2 * PANEL / SLAB;
    Vec rights[2][VECTORS];
#pragma GCC unroll 2
    for (int k = 0; k < 2; ++k) {
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; ++j) rights[k][j] = load(right + k * PANEL + j * W);
#pragma GCC unroll 6
      for (int i = 0; i < ROWS; ++i) {
        if constexpr (VNNI) {
#pragma GCC unroll 4
          for (int j = 0; j < VECTORS; ++j) add_with_vnni(acc[i][j], splat_bits(left + i * PAIRS + k), rights[k][j]);
        } else if (k == 1) {
          add_as_winograd(acc[i], left + i * PAIRS, rights);
        }
      }
    }
  }
  constexpr int IN_UNIT = W < UNIT ? VECTORS : 1;
  float* const sums = p.sums;
  const float *const a_scales = p.a_scales, *const b_scales = p.b_scales, *const least = p.least + p.unit;
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
    for (int first = 0; first < VECTORS; first += IN_UNIT) {
      Vec parts[IN_UNIT];
#pragma GCC unroll 2
      for (int j = 0; j < IN_UNIT; ++j)
        parts[j] = __builtin_convertvector((Ints)acc[i][first + j], Vec) * load(b_scales + (first + j) * W);
      if (__builtin_expect(!bits(max(abs(parts[0]), abs(parts[IN_UNIT - 1])) >= least[first]), 0)) {
        if (a_scales[i] != 0) p.redo[i] |= 1 << (p.unit + first);
        continue;
      }
#pragma GCC unroll 2
      for (int j = 0; j < IN_UNIT; ++j) {
        float* const to = sums + i * SLAB + (first + j) * W;
        store(to, PK_X86(fmadd_ps)(parts[j], splat(a_scales[i]), load(to)));
      }
    }
}

// Adds to the sums.
template <bool VNNI, int ROWS = rows_in_registers(VNNI), int VECTORS = NV>
PK_INLINE void multiply_block(const BlockProduct& p, Index rows, Index vectors) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply_block<VNNI, ROWS - 1, VECTORS>(p, rows, vectors);
  if constexpr (VECTORS > 1)
    if (vectors < VECTORS) return multiply_block<VNNI, ROWS, VECTORS - 1>(p, rows, vectors);
  block_kernel<ROWS, VECTORS, VNNI>(p);
}

}  // namespace pk::PK_ISA
