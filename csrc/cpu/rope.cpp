// RoPE on q and k, after an RMSNorm over each head where there are weights.
// A head is read whole before any of it is written, so an output may be its input.
#include "kernels.h"
#include "row_blocks.h"

namespace pk::PK_ISA {
namespace {

// Where things lie in a working head: its two halves follow each other, each padded with zeros to whole vectors.
struct Head {
  Index half, second, floats;

  explicit Head(const Rope& a) : half(a.size / 2), second(round_up(half, W)), floats(2 * second) {}

  PK_INLINE void fetch(Rows from, float* to) const {
    with_type(from.dtype, [*this, from, to](auto type) __attribute__((always_inline)) {
      const char* const rest = from.from(0, half).data;
      for (Index j = 0; j < half; j += W)
        store(to + j, read(type, from.data, j, half)), store(to + second + j, read(type, rest, j, half));
    });
  }

  // `values(j, one, two)` gives the two vectors at column j of each half.
  template <class Values>
  PK_INLINE void emit(Rows to, Values values) const {
    with_type(to.dtype, [*this, to, values](auto type) __attribute__((always_inline)) {
      char* const rest = to.from(0, half).data;
      for (Index j = 0; j < half; j += W) {
        Vec one, two;
        values(j, one, two);
        write(type, to.data, j, half, one), write(type, rest, j, half, two);
      }
    });
  }
};

// A thread's working heads. `scale` is shift + weight, and null without a norm.
struct Work {
  float *cos, *sin, *scale, *z, *d;
};

// Calls `body(work, of, row, col)` for each head of those among q and k that `wanted` has. `of` picks q or k.
template <class Body>
void for_heads(const Rope& a, const QueryKey& wanted, int threads, Body body) {
  const Head head(a);
  Tensor QueryKey::* const sides[2] = {&QueryKey::q, &QueryKey::k};
  const Index widths[2] = {a.q_width, a.k_width}, n = head.floats;
  for_row_blocks(threads, a.rows, a.q_width + a.k_width, [&](Index first, Index end) {
    const Buffer memory(6 * n);
    float* const scales = memory + 4 * n;
    for (Index side = 0; a.weights.q.data && side < 2; ++side) {
      float* const scale = scales + side * n;
      head.fetch(rows_of(a.weights.*sides[side]), scale);
      for (Index j = 0; j < n; j += W) store(scale + j, load(scale + j) + a.shift);
    }
    Work work{memory, memory + n, nullptr, memory + 2 * n, memory + 3 * n};
    for (Index i = first; i < end; ++i) {
      head.fetch(rows_of(a.cos).from(i % a.positions), work.cos);
      head.fetch(rows_of(a.sin).from(i % a.positions), work.sin);
      for (Index side = 0; side < 2; ++side) {
        work.scale = a.weights.q.data ? scales + side * n : nullptr;
        for (Index col = 0; (wanted.*sides[side]).data && col < widths[side]; col += a.size)
          body(work, sides[side], i, col);
      }
    }
  });
}

PK_INLINE float inverse_rms(const Rope& a, const float* z, Index floats) {
  return 1 / __builtin_sqrtf(dot(z, z, floats) / a.size + a.eps);
}

}  // namespace

void rope_forward(const Rope& a, const QueryKey& out, int threads) {
  for_heads(a, out, threads, [&, head = Head(a)](const Work w, Tensor QueryKey::* of, Index i, Index col) {
    head.fetch(rows_of(a.input.*of).from(i, col), w.z);
    if (w.scale) {
      const float inverse = inverse_rms(a, w.z, head.floats);
      for (Index j = 0; j < head.floats; j += W) store(w.z + j, load(w.z + j) * inverse * load(w.scale + j));
    }
    head.emit(rows_of(out.*of).from(i, col), [w, second = head.second](Index j, Vec& one, Vec& two) {
      const Index k = second + j;
      one = load(w.z + j) * load(w.cos + j) - load(w.z + k) * load(w.sin + j);
      two = load(w.z + k) * load(w.cos + k) + load(w.z + j) * load(w.sin + k);
    });
  });
}

void rope_backward(const Rope& a, const QueryKey& d_out, const QueryKey& grads, int threads) {
  for_heads(a, grads, threads, [&, head = Head(a)](const Work w, Tensor QueryKey::* of, Index i, Index col) {
    const Index second = head.second;
    const Rows to = rows_of(grads.*of).from(i, col);
    const auto turn_back = [w, second](Index j, Vec& one, Vec& two) {
      const Index k = second + j;
      one = load(w.d + j) * load(w.cos + j) + load(w.d + k) * load(w.sin + k);
      two = load(w.d + k) * load(w.cos + k) - load(w.d + j) * load(w.sin + j);
    };
    head.fetch(rows_of(d_out.*of).from(i, col), w.d);
    if (!w.scale) return head.emit(to, turn_back);

    head.fetch(rows_of(a.input.*of).from(i, col), w.z);
    for (Index j = 0; j < second; j += W) {
      Vec one, two;
      turn_back(j, one, two);
      store(w.d + j, one * load(w.scale + j)), store(w.d + second + j, two * load(w.scale + second + j));
    }
    const float inverse = inverse_rms(a, w.z, head.floats);
    const float along = dot(w.d, w.z, head.floats) / a.size * inverse * inverse;
    head.emit(to, [w, second, inverse, along](Index j, Vec& one, Vec& two) {
      one = (load(w.d + j) - load(w.z + j) * along) * inverse;
      two = (load(w.d + second + j) - load(w.z + second + j) * along) * inverse;
    });
  });
}

}  // namespace pk::PK_ISA
