// norm(residual + drop(x)). A row stays in the first-level cache, so backward finds its statistics again.
#include "bottleneck.h"
#include "kernels.h"
#include "row_blocks.h"

namespace pk::PK_ISA {
namespace {

PK_INLINE float total(const float* row, Index n) {
  Vec even{}, odd{};
  Index j = 0;
  for (; j + W < n; j += 2 * W) even += load(row + j), odd += load(row + j + W);
  return sum(j < n ? even + odd + load(row + j) : even + odd);
}

PK_INLINE float dot(const float* a, const float* b, Index n) {
  Vec sums[4] = {};
  Index j = 0;
  for (; j + 3 * W < n; j += 4 * W)
    for (Index k = 0; k < 4; ++k) sums[k] += load(a + j + k * W) * load(b + j + k * W);
  for (; j < n; j += W) sums[0] += load(a + j) * load(b + j);
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Centres a working row, unless the norm is RMS, and returns the inverse of its deviation.
PK_INLINE float centre(const Norm& a, float* z) {
  const Index n = a.cols;
  if (!a.rms) {
    const float mean = total(z, n) / n;
    for (Index j = 0; j < n; j += W) store(z + j, keep(lanes() < int32_t(n - j), load(z + j) - mean));
  }
  return 1 / __builtin_sqrtf(dot(z, z, n) / n + a.eps);
}

// A vector of the caller's as a working row; zeros if it is absent.
struct Line : Buffer {
  Line(const Tensor& t, Index n) : Buffer(round_up(n, W)) {
    t.data ? load_rows(rows_of(t), 1, n, {*this, 0}) : fill_zero({*this, 0}, 1, n);
  }
};

}  // namespace

void add_norm_forward(const Norm& a, const NormOutput& o, int threads) {
  const RowDropout dropout(a.dropout, a.cols);
  const Line weight(a.weight, a.cols), bias(o.bias, a.cols);
  for_row_blocks(threads, a.rows, a.cols, [&](Index first, Index end) {
    const Buffer memory(round_up(a.cols, W));
    with_type(o.out.dtype, [&, n = a.cols, z = (float*)memory, w = (float*)weight, b = (float*)bias](auto type) {
      for (Index i = first; i < end; ++i) {
        load_rows(rows_of(o.x).from(i), 1, n, {z, 0});
        if (a.sum.data) {  // the norm reads the sum as it is stored, which is what backward will see
          const char* residual = o.residual.data ? rows_of(o.residual).row(i) : nullptr;
          char* const stored = rows_of(a.sum).row(i);
          const auto drop = dropout.row(i);
          for (Index j = 0; j < n; j += W) {
            const Vec h = drop(load(z + j), j), both = residual ? h + read(type, residual, j, n) : h;
            write(type, stored, j, n, both);
            store(z + j, type.decode(type.encode(both)));
          }
        }
        const float inverse = centre(a, z);
        char* const out = rows_of(o.out).row(i);
        for (Index j = 0; j < n; j += W) write(type, out, j, n, load(z + j) * inverse * load(w + j) + load(b + j));
      }
    });
  });
}

void add_norm_backward(const Norm& a, const NormGrads& g, int threads) {
  const RowDropout dropout(a.dropout, a.cols);
  const Line weight(a.weight, a.cols);
  const Index n = a.cols, share = cdiv(a.rows, g.slots);
  parallel_for(threads, g.slots, [&](Index slot) {
    const Scratch memory(4, n);
    const Matrix lines = memory;
    float *const z = lines.row(0), *const d = lines.row(1), *const d_w = lines.row(2), *const d_b = lines.row(3);
    const float* const w = weight;
    fill_zero(lines.from(2), 2, n);
    for (Index i = slot * share; i < min((slot + 1) * share, a.rows); ++i) {
      load_rows(rows_of(a.sum).from(i), 1, n, {z, 0});
      load_rows(rows_of(g.d_out).from(i), 1, n, {d, 0});
      const float inverse = centre(a, z);
      for (Index j = 0; g.parts.data && j < n; j += W) {
        store(d_w + j, load(d_w + j) + load(d + j) * load(z + j) * inverse);
        store(d_b + j, load(d_b + j) + load(d + j));
      }
      for (Index j = 0; j < n; j += W) store(d + j, load(d + j) * load(w + j));
      const float mean = a.rms ? 0 : total(d, n) / n, along = dot(d, z, n) / n * inverse * inverse;
      for (Index j = 0; j < n; j += W) store(d + j, (load(d + j) - mean - load(z + j) * along) * inverse);
      if (g.d_sum.data) store_rows({d, 0}, 1, n, rows_of(g.d_sum).from(i));
      if (!g.d_x.data) continue;
      const auto drop = dropout.row(i);
      for (Index j = 0; j < n; j += W) store(d + j, drop(load(d + j), j));
      store_rows({d, 0}, 1, n, rows_of(g.d_x).from(i));
    }
    if (g.parts.data) store_rows(lines.from(2), 2, n, rows_of(g.parts, 0, slot));
  });
}

}  // namespace pk::PK_ISA
