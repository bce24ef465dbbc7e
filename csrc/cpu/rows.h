// Moving rows between the caller's tensors, in any dtype, and float32 working memory.
// A working row is padded with zeros to whole vectors.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

PK_INLINE Index element_size(DType dtype) { return dtype == DType::float32 ? 4 : dtype == DType::boolean ? 1 : 2; }

// A matrix of the caller's, from some row on.
struct Rows {
  char* data;
  DType dtype;
  Index stride;

  char* row(Index i) const { return data + i * stride * element_size(dtype); }
  Rows from(Index i, Index col = 0) const { return {data ? row(i) + col * element_size(dtype) : data, dtype, stride}; }
  bool usable_in_place(Index cols) const { return dtype == DType::float32 && cols % W == 0; }
};

PK_INLINE Rows rows_of(const Tensor& t, Index batch = 0, Index head = 0, Index first = 0) {
  const Index offset = batch * t.batch + head * t.head + first * t.row;
  return {t.data ? t.data + offset * element_size(t.dtype) : nullptr, t.dtype, t.row};
}

// A float32 matrix with dense rows.
struct Matrix {
  float* data;
  Index stride;

  float* row(Index i) const { return data + i * stride; }
  Matrix from(Index i, Index col = 0) const { return {row(i) + col, stride}; }
  Rows as_rows() const { return {(char*)data, DType::float32, stride}; }
};

// A stride for working rows that spreads a column over the cache's sets: an odd number of lines.
PK_INLINE Index spread_stride(Index cols) { return (cdiv(cols, 16) | 1) * 16; }

inline void fill_zero(Matrix to, Index rows, Index cols) {
  for (Index i = 0; i < rows; ++i)
    for (Index j = 0; j < cols; j += W) store(to.row(i) + j, Vec{});
}

// Whole vectors have a loop of their own, free of the test for a row's end.
template <class T>
PK_INLINE void load_row(T type, const char* from, Index cols, float* to, float factor) {
  Index j = 0;
#pragma GCC unroll 4
  for (; j + W <= cols; j += W) store(to + j, read(type, from, j, j + W) * factor);
  if (j < cols) store(to + j, read(type, from, j, cols) * factor);
}

template <class T>
PK_INLINE void store_row(T type, const float* from, Index cols, char* to, float factor) {
  Index j = 0;
#pragma GCC unroll 4
  for (; j + W <= cols; j += W) write(type, to, j, j + W, load(from + j) * factor);
  if (j < cols) write(type, to, j, cols, load(from + j) * factor);
}

inline void load_rows(Rows from, Index rows, Index cols, Matrix to, float factor = 1) {
  with_type(from.dtype, [=](auto type) {
    for (Index i = 0; i < rows; ++i) load_row(type, from.row(i), cols, to.row(i), factor);
  });
}

inline void store_rows(Matrix from, Index rows, Index cols, Rows to, float factor = 1) {
  with_type(to.dtype, [=](auto type) {
    for (Index i = 0; i < rows; ++i) store_row(type, from.row(i), cols, to.row(i), factor);
  });
}

// The rows as float32: where they are if they already qualify, else copied to `spare`.
inline Matrix as_floats(Rows from, Index rows, Index cols, Matrix spare) {
  if (from.usable_in_place(cols)) return {(float*)from.data, from.stride};
  load_rows(from, rows, cols, spare);
  return spare;
}

// The right operand of a product. Vector j of row k is at data + k * row + j * vector.
struct Panels {
  float* data;
  Index row, vector;

  Panels(float* data, Index row, Index vector) : data(data), row(row), vector(vector) {}
  Panels(Matrix m) : Panels(m.data, m.stride, W) {}
  // The fast layout: each vector-wide panel of `rows` rows is contiguous.
  static Panels packed(float* data, Index rows) { return {data, W, rows * W}; }
  Panels from(Index k, Index col) const { return {data + k * row + col / W * vector, row, vector}; }
};

inline void pack(Rows from, Index rows, Index cols, Panels to) {
  with_type(from.dtype, [=](auto type) {
    for (Index i = 0; i < rows; ++i) {
      const char* source = from.row(i);
      float* target = to.from(i, 0).data;
      for (Index j = 0; j < cols; j += W, target += to.vector) store(target, read(type, source, j, cols));
    }
  });
}

inline void unpack(Panels from, Index rows, Index cols, Rows to) {
  with_type(to.dtype, [=](auto type) {
    for (Index i = 0; i < rows; ++i)
      for (Index j = 0; j < cols; j += W) write(type, to.row(i), j, cols, load(from.from(i, j).data));
  });
}

// Packs the transpose: `to` gets `cols` rows of `rows` elements.
inline void pack_transposed(Rows from, Index rows, Index cols, Panels to) {
  with_type(from.dtype, [=](auto type) {
    for (Index i = 0; i < rows; i += W)
      for (Index j = 0; j < cols; j += W) {
        float* target = to.from(j, i).data;
        auto move = [&](Index valid_rows, Index valid_cols) __attribute__((always_inline)) {
          Vec block[W];
          const char* corner = from.from(i, j).data;
          constexpr Index size = sizeof(typename decltype(type)::Raw) / W;
          for (Index r = 0; r < W; ++r)
            block[r] = r < valid_rows ? read(type, corner + r * from.stride * size, 0, valid_cols) : Vec{};
          transpose(block);
          for (Index c = 0; c < valid_cols; ++c) store(target + c * to.row, block[c]);
        };
        if (i + W <= rows && j + W <= cols)
          move(W, W);
        else
          move(min(W, rows - i), min(W, cols - j));
      }
  });
}

}  // namespace pk::PK_ISA
