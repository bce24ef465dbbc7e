// norm(residual + drop(x)). A row stays in the first-level cache, so backward finds its statistics again.
#include "bottleneck.h"
#include "kernels.h"
#include "row_blocks.h"

namespace pk::PK_ISA {
namespace {

// Centres a working row, unless the norm is RMS, and returns the inverse of its deviation.
PK_INLINE float centre(const Norm& a, float* z) {
  const Index n = a.cols;
  if (!a.rms) {
    const float mean = total(z, n) / n;
    for (Index j = 0; j < n; j += W) store(z + j, keep(lanes() < int32_t(n - j), load(z + j) - mean));
  }
  return 1 / __builtin_sqrtf(dot(z, z, n) / n + a.eps);
}

}  // namespace

void add_norm_forward(const Norm& a, const NormOutput& o, int threads) {
  const RowDropout dropout(a.dropout, a.cols);
  const Line weight(a.weight, a.cols, a.shift), bias(o.bias, a.cols);
  for_row_blocks(threads, a.rows, a.cols, [&](Index first, Index end) {
    const Buffer memory(round_up(a.cols, W));
    const Index n = a.cols;
    float *const z = memory, *const w = weight, *const b = bias;
    for (Index i = first; i < end; ++i) {
      load_rows(rows_of(o.x).from(i), 1, n, {z, 0});
      if (a.sum.data)  // the norm reads the sum as it is stored, which is what backward will see
        with_type(a.sum.dtype, [&, n, z](auto type) {
          const char* residual = o.residual.data ? rows_of(o.residual).row(i) : nullptr;
          char* const stored = rows_of(a.sum).row(i);
          const auto drop = dropout.row(i);
          for (Index j = 0; j < n; j += W) {
            const Vec h = drop(load(z + j), j), both = residual ? h + read(type, residual, j, n) : h;
            write(type, stored, j, n, both);
            store(z + j, type.decode(type.encode(both)));
          }
        });
      with_type(o.out.dtype, [=, inverse = centre(a, z), out = rows_of(o.out).row(i)](auto type) {
        for (Index j = 0; j < n; j += W) write(type, out, j, n, load(z + j) * inverse * load(w + j) + load(b + j));
      });
    }
  });
}

void add_norm_backward(const Norm& a, const NormGrads& g, int threads) {
  const RowDropout dropout(a.dropout, a.cols);
  const Line weight(a.weight, a.cols, a.shift);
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
      if (g.addend.data) add_row(rows_of(g.addend).from(i), n, d);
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
