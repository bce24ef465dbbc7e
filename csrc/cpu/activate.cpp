// drop(f(x) * up) and its gradients, each in one pass.
#include "activations.h"
#include "kernels.h"
#include "row_blocks.h"

namespace pk::PK_ISA {
namespace {

PK_INLINE char* row_or_null(const Tensor& t, Index i) { return t.data ? rows_of(t).row(i) : nullptr; }

}  // namespace

void activate_forward(const Activate& a, const Tensor& out, int threads) {
  const RowDropout dropout(a.dropout, a.cols);
  for_row_blocks(threads, a.rows, a.cols, [&](Index first, Index end) {
    with_type(out.dtype, [&, n = a.cols, activation = a.activation](auto type) {
      for (Index i = first; i < end; ++i) {
        const char *x = row_or_null(a.x, i), *up = row_or_null(a.up, i);
        char* const to = row_or_null(out, i);
        const auto drop = dropout.row(i);
        for (Index j = 0; j < n; j += W) {
          const Vec h = activated(activation, read(type, x, j, n)).value;
          write(type, to, j, n, drop(up ? h * read(type, up, j, n) : h, j));
        }
      }
    });
  });
}

void activate_backward(const Activate& a, const ActivateGrads& g, int threads) {
  const RowDropout dropout(a.dropout, a.cols);
  for_row_blocks(threads, a.rows, a.cols, [&](Index first, Index end) {
    with_type(g.d_out.dtype, [&, n = a.cols, activation = a.activation](auto type) {
      for (Index i = first; i < end; ++i) {
        const char *x = row_or_null(a.x, i), *up = row_or_null(a.up, i), *d_out = row_or_null(g.d_out, i);
        char *const d_x = row_or_null(g.d_x, i), *const d_up = row_or_null(g.d_up, i);
        const auto drop = dropout.row(i);
        for (Index j = 0; j < n; j += W) {
          const Activated h = activated(activation, read(type, x, j, n));
          const Vec d = drop(read(type, d_out, j, n), j);
          if (d_x) write(type, d_x, j, n, (up ? d * read(type, up, j, n) : d) * h.slope);
          if (d_up) write(type, d_up, j, n, d * h.value);
        }
      }
    });
  });
}

}  // namespace pk::PK_ISA
