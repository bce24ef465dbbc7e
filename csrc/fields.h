// Reading the tuples that Python passes into the structs of cpu/api.h and cuda/api.h.
#pragma once

#include <pybind11/pybind11.h>

#include "cpu/api.h"

namespace py = pybind11;

namespace pk {

// Reads a tuple's items into fields, one after another.
class Fields {
 public:
  template <class... Field>
  static void read(const py::tuple& items, Field&... fields) {
    if (items.size() != sizeof...(fields))
      throw py::value_error("the extension was built from other sources than the package; reinstall peft_kernels");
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
  static void assign(py::handle item, Activation& field) { field = Activation(item.cast<int>()); }
  static void assign(py::handle item, Tensor& t) {
    read(item.cast<py::tuple>(), t.data, t.dtype, t.batch, t.head, t.row);
  }
  static void assign(py::handle item, Dropout& d) {
    read(item.cast<py::tuple>(), d.seed, d.half_threshold, d.rescale, d.on);
  }
};

}  // namespace pk
