// The work between the loss's matmuls, as ops/linear_cross_entropy/call.py describes it.
#include "functions.h"
#include "kernels.h"
#include "row_blocks.h"

namespace pk::PK_ISA {
namespace {

constexpr float LIFT = 256;  // as in call.py

// One row of `Running::stats`.
struct Stats {
  float top, mass, aimed, sum;
};

PK_INLINE Vec exp(Vec x) { return exp2(x * LOG2E); }
PK_INLINE Vec capped(Vec z, float softcap) { return softcap ? tanh(z / softcap) * softcap : z; }
// The cap's slope, from its result.
PK_INLINE Vec slope_at(Vec z, float softcap) { return 1.0f - (z / softcap) * (z / softcap); }

// The row's logits under the cap, as a working row. The chunk joins `top` and `sum`.
PK_INLINE void fetch(Rows logits, Index n, float softcap, float* z, Stats& stats) {
  with_type(logits.dtype, [=, &stats](auto type) {
    Vec top = splat(stats.top), added{};
    for (Index j = 0; j < n; j += W) {
      Vec value = capped(read(type, logits.data, j, n), softcap);
      added += value;
      if (j + W > n) value = lanes() < int32_t(n - j) ? value : splat(-INF);
      store(z + j, value), top = max(value, top);
    }
    stats.top = largest(top), stats.sum += sum(added);
  });
}

// Fills `p` with exp(z - top), and sums it in short runs, so that a long row gathers little rounding.
PK_INLINE float exponentials(const float* z, Index n, float top, float* p) {
  constexpr Index RUN = 32 * W;
  double mass = 0;
  for (Index first = 0; first < n; first += RUN) {
    Vec run{};
    for (Index j = first, end = min(first + RUN, n); j < end; j += W) {
      const Vec value = exp(load(z + j) - top);
      store(p + j, value), run += value;
    }
    mass += sum(run);
  }
  return float(mass);
}

// The working row becomes row i of mean + part.
PK_INLINE void fetch_mean(const Running& r, Index i, float* to, float factor) {
  load_rows(rows_of(r.mean).from(i), 1, r.width, {to, 0}, factor);
  add_row(rows_of(r.part).from(i), r.width, to, factor);
}

}  // namespace

void cross_entropy_forward(const CrossEntropy& a, const Chunk& c, const Running& r, const Tensor& slopes, int threads) {
  const Index n = c.count, padded = round_up(max(n, r.width), W);
  for_row_blocks(threads, a.rows, n, [&](Index first, Index end) {
    const Buffer memory(2 * padded);
    float *const z = memory, *const p = memory + padded;
    for (Index i = first; i < end; ++i) {
      Stats& stats = reinterpret_cast<Stats*>(r.stats)[i];
      const Stats before = c.first ? stats : Stats{-__FLT_MAX__, 0, 0, 0};
      const Index label = a.labels[i] - c.first;
      const bool inside = 0 <= label && label < n;
      stats = before;
      fetch(rows_of(c.logits).from(i), n, a.softcap, z, stats);
      const float earlier = before.mass * exp(splat(before.top - stats.top))[0];
      stats.mass = earlier + exponentials(z, n, stats.top, p);
      if (inside) stats.aimed = z[label], p[label] = 0;
      if (!r.mean.data) continue;

      const float inverse = stats.mass > 0 ? 1 / stats.mass : 0;  // a bias of -inf may hide every class so far
      for (Index j = 0; a.softcap && j < n; j += W) {
        const Vec slope = slope_at(load(z + j), a.softcap);
        store(z + j, slope), store(p + j, load(p + j) * slope);
      }
      if (slopes.data) store_rows({z, 0}, 1, n, rows_of(slopes).from(i), 1 / LIFT);
      store_rows({p, 0}, 1, n, rows_of(c.logits).from(i), LIFT * inverse);
      c.first ? fetch_mean(r, i, z, earlier * inverse) : fill_zero({z, 0}, 1, r.width);
      store_rows({z, 0}, 1, r.width, rows_of(r.mean).from(i));
    }
  });
}

void cross_entropy_finish(const CrossEntropy& a, const Running& r, const LossOutput& o, int threads) {
  const float share = a.smoothing / a.classes;
  for_row_blocks(threads, a.rows, max(r.width, 1), [&](Index first, Index end) {
    const Buffer line(round_up(r.width, W));
    for (Index i = first; i < end; ++i) {
      const Stats& s = reinterpret_cast<const Stats*>(r.stats)[i];
      const Index label = a.labels[i];
      const bool counted = 0 <= label && label < a.classes;
      const float log_mass = __builtin_logf(s.mass);
      const float aimed = a.smoothing ? (1 - a.smoothing) * s.aimed + share * s.sum : s.aimed;
      o.losses[i] = counted ? (s.top - aimed) + log_mass : 0, o.lse[i] = s.top + log_mass;
      if (!r.mean.data) continue;

      if (counted) {
        const float slope = a.softcap ? slope_at(splat(s.aimed), a.softcap)[0] : 1;
        const float p = exp(splat(s.aimed - s.top))[0] / s.mass;
        fetch_mean(r, i, line, 1 / LIFT);
        add_row(rows_of(o.weight).from(label), r.width, line, (p - (1 - a.smoothing)) * slope);
        if (o.spread.data) add_row(rows_of(o.spread).from(i), r.width, line, -share);
      } else {
        fill_zero({line, 0}, 1, r.width);
      }
      store_rows({line, 0}, 1, r.width, rows_of(r.mean).from(i));
    }
  });
}

void cross_entropy_backward(const CrossEntropy& a, const Chunk& c, const float* lse, const float* d_losses,
                            int threads) {
  for_row_blocks(threads, a.rows, c.count, [&](Index first, Index end) {
    with_type(c.logits.dtype, [&, n = c.count, softcap = a.softcap, smoothing = a.smoothing](auto type) {
      const float share = smoothing / a.classes;
      for (Index i = first; i < end; ++i) {
        char* const row = rows_of(c.logits).row(i);
        const int32_t label = int32_t(a.labels[i] - c.first);
        const float d_loss = a.labels[i] < 0 ? 0 : d_losses[i], top = lse[i];
        for (Index j = 0; j < n; j += W) {
          const Vec z = capped(read(type, row, j, n), softcap);
          const Vec d = (exp(z - top) - share - keep(lanes() + int32_t(j) == label, splat(1 - smoothing))) * d_loss;
          write(type, row, j, n, softcap ? d * slope_at(z, softcap) : d);
        }
      }
    });
  });
}

}  // namespace pk::PK_ISA
