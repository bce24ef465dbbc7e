// Reading the tuples of numbers that Python passes into the structs of cuda/api.h.
#pragma once

#include <pybind11/pybind11.h>

#include "cpu/api.h"

namespace py = pybind11;

namespace pk {

inline void expect_fields(const py::tuple& items, size_t count) {
  if (items.size() != count)
    throw py::value_error("the extension was built from other sources than the package; reinstall peft_kernels");
}

// Reads a tuple's items into fields, one after another.
class Fields {
 public:
  template <class... Field>
  static void read(const py::tuple& items, Field&... fields) {
    expect_fields(items, sizeof...(fields));
    size_t next = 0;
    (assign(items[next++], fields), ...);
  }

 private:
  template <class T>
  static void assign(py::handle item, T& field) {
    field = item.cast<T>();
  }
  template <class T>
  static void assign(py::handle item, T*& field) {
    field = reinterpret_cast<T*>(item.cast<uintptr_t>());
  }
  static void assign(py::handle item, DType& field) { field = DType(item.cast<int>()); }
  static void assign(py::handle item, Tensor& t) {
    read(item.cast<py::tuple>(), t.data, t.dtype, t.batch, t.head, t.row);
  }
};

}  // namespace pk
