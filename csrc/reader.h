// Reading the tensors and options of a call into the structs of cpu/api.h.
// A tensor is asked about itself through Python's C API, which needs no torch header.
#pragma once

#include <array>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "fields.h"

namespace pk {

// Never released, since they would outlive the interpreter.
inline struct {
  PyObject *data_ptr, *dtype, *shape, *stride, *is_cpu, *contiguous, *is_contiguous;  // interned names
  PyObject *dtypes[4], *int32, *int64, *uint8;                                        // the first in DType's order
} torch;

inline void load_torch() {
  const auto name = PyUnicode_InternFromString;
  const auto dtype = [module = py::module_::import("torch")](const char* which) {
    return py::object(module.attr(which)).release().ptr();
  };
  torch = {name("data_ptr"),      name("dtype"),
           name("shape"),         name("stride"),
           name("is_cpu"),        name("contiguous"),
           name("is_contiguous"), {dtype("float32"), dtype("bfloat16"), dtype("float16"), dtype("bool")},
           dtype("int32"),        dtype("int64"),
           dtype("uint8")};
}

inline Index bytes_of(DType dtype) { return dtype == DType::float32 ? 4 : dtype == DType::boolean ? 1 : 2; }

// A tensor, and the fields that get the sizes of its last N axes.
template <size_t N>
struct Operand {
  Tensor& tensor;
  bool written;
  std::array<Index*, N> sizes;
};

template <class... Size>
Operand<sizeof...(Size)> output_if(bool written, Tensor& tensor, Size&... sizes) {
  return {tensor, written, {&sizes...}};
}
template <class... Size>
auto input(Tensor& tensor, Size&... sizes) {
  return output_if(false, tensor, sizes...);
}
template <class... Size>
auto output(Tensor& tensor, Size&... sizes) {
  return output_if(true, tensor, sizes...);
}

// A matrix that is read as its transpose, where that is the one with dense rows.
struct Turnable {
  Tensor& tensor;
  Index &rows, &cols;
  bool& turned;
};

using Seed = const int64_t*;  // null without dropout

inline Dropout dropout_of(Seed seed, double rate) {
  return {seed ? *seed : 0, uint32_t(rate * 0x1p31), float(1 / (1 - rate)), seed != nullptr};
}

// Lives for one call, and keeps alive the copies that it makes for it.
class Reader {
 public:
  explicit Reader(int threads) : threads_(threads) {}

  // Reads a tuple's items into fields, one after another. A plain `Tensor` is an input.
  template <class... Field>
  void read(const py::tuple& items, Field&&... fields) {
    expect_fields(items, sizeof...(fields));
    Py_ssize_t next = 0;
    (take(PyTuple_GET_ITEM(items.ptr(), next++), fields), ...);
  }

  template <class Kernel, class... Arguments>
  void run(Kernel kernel, const Arguments&... arguments) {
    py::gil_scoped_release released;
    if (!large_outputs_.empty()) expect_writes(large_outputs_.data(), Index(large_outputs_.size()), threads_);
    kernel(arguments..., threads_);
  }

  // For a trace, which makes the same call again on tensors that its guard has found alike.
  static py::bytes layout(py::handle tensor) {
    const Layout found = ask_layout(tensor);
    return {reinterpret_cast<const char*>(&found), sizeof found};
  }

 private:
  static constexpr Index AXES = 4, UNREADABLE = 4;
  static constexpr Index LARGE = 2 << 20;  // bytes of an output whose page faults are worth sparing

  // Axes align at the end.
  struct Layout {
    Index sizes[AXES] = {1, 1, 1, 1}, strides[AXES] = {0, 0, 0, 1};
    Index code = 0;  // a DType's, or UNREADABLE

    Index count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
    Index step(Index axis) const { return sizes[axis] == 1 ? 0 : strides[axis]; }
  };

  static py::object owned(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  static py::object get(py::handle tensor, PyObject* name) { return owned(PyObject_GetAttr(tensor.ptr(), name)); }
  static py::object ask(py::handle tensor, PyObject* name) {
    return owned(PyObject_CallMethodNoArgs(tensor.ptr(), name));
  }
  static bool is_on_cpu(py::handle tensor) { return get(tensor, torch.is_cpu).ptr() == Py_True; }
  static char* address(py::handle tensor) { return (char*)ask(tensor, torch.data_ptr).cast<uintptr_t>(); }

  [[noreturn]] static void refuse(py::handle tensor, const char* verb) {
    const py::str message("the extension cannot {} a {} tensor on {} with strides {}");
    throw py::value_error(
        std::string(message.format(verb, tensor.attr("dtype"), tensor.attr("device"), tensor.attr("stride")())));
  }

  static void read_axes(py::handle tensor, const py::tuple& values, Index (&to)[AXES]) {
    const Index count = PyTuple_GET_SIZE(values.ptr());
    if (count > AXES) refuse(tensor, "read");
    for (Index i = 0; i < count; ++i) to[AXES - count + i] = PyLong_AsLongLong(PyTuple_GET_ITEM(values.ptr(), i));
    if (PyErr_Occurred()) throw py::error_already_set();
  }

  // A pair of a tensor and what `layout` gave for one like it spares all questions but that for the address.
  static bool is_known(py::handle item) { return PyTuple_CheckExact(item.ptr()); }
  static py::handle tensor_in(py::handle item) { return is_known(item) ? PyTuple_GET_ITEM(item.ptr(), 0) : item.ptr(); }

  static Layout layout_of(py::handle tensor) {
    if (!is_known(tensor)) return ask_layout(tensor);
    Layout layout;
    PyObject* const bytes = PyTuple_GET_SIZE(tensor.ptr()) == 2 ? PyTuple_GET_ITEM(tensor.ptr(), 1) : Py_None;
    if (!PyBytes_Check(bytes) || PyBytes_GET_SIZE(bytes) != sizeof layout) throw py::type_error("no tensor was given");
    std::memcpy(&layout, PyBytes_AS_STRING(bytes), sizeof layout);
    return layout;
  }

  static Layout ask_layout(py::handle tensor) {
    Layout layout;
    if (tensor.is_none()) return {{0, 0, 0, 0}, {0, 0, 0, 1}};
    read_axes(tensor, get(tensor, torch.shape), layout.sizes);
    read_axes(tensor, ask(tensor, torch.stride), layout.strides);
    const py::object dtype = get(tensor, torch.dtype);
    while (layout.code < UNREADABLE && torch.dtypes[layout.code] != dtype.ptr()) ++layout.code;
    if (!is_on_cpu(tensor)) layout.code = UNREADABLE;
    return layout;
  }

  // Vector loads need a dense last axis, so an input that has none is copied.
  Tensor describe(py::handle item, Layout layout, bool written) {
    if (layout.count() == 0) return {};
    py::handle tensor = tensor_in(item);
    const bool dense = layout.strides[3] == 1 || layout.sizes[3] == 1;
    if (layout.code == UNREADABLE || (written && !dense)) refuse(tensor, written ? "write" : "read");
    if (!dense) tensor = copies_.emplace_back(ask(tensor, torch.contiguous)), layout = layout_of(tensor);
    const Tensor t{address(tensor), DType(layout.code), layout.step(0), layout.step(1), layout.step(2)};
    const Index bytes = layout.count() * bytes_of(t.dtype);
    if (written && bytes >= LARGE) large_outputs_.push_back({uintptr_t(t.data), uintptr_t(t.data) + bytes});
    return t;
  }

  template <size_t N>
  void take(py::handle item, Operand<N>& operand) {
    const Layout layout = layout_of(item);
    const Index* size = layout.sizes + (AXES - N);
    for (Index* field : operand.sizes) *field = *size++;
    operand.tensor = describe(item, layout, operand.written);
  }

  void take(py::handle item, Tensor& field) { field = describe(item, layout_of(item), false); }

  void take(py::handle item, Turnable& matrix) {
    Layout layout = layout_of(item);
    matrix.rows = layout.sizes[2], matrix.cols = layout.sizes[3], matrix.turned = layout.strides[2] == 1;
    if (matrix.turned) std::swap(layout.sizes[2], layout.sizes[3]), std::swap(layout.strides[2], layout.strides[3]);
    matrix.tensor = describe(item, layout, false);
  }

  // A tensor that the kernel takes as one dense array: of floats, of int64, of bytes, or else of int32.
  template <class T>
  void take(py::handle item, T*& field) {
    using Element = std::remove_const_t<T>;
    field = nullptr;
    if (item.is_none()) return;
    if (is_known(item)) return void(field = reinterpret_cast<T*>(address(tensor_in(item))));
    PyObject* const dtype = std::is_same_v<Element, float>     ? torch.dtypes[0]
                            : std::is_same_v<Element, int64_t> ? torch.int64
                            : std::is_same_v<Element, uint8_t> ? torch.uint8
                                                               : torch.int32;
    if (!is_on_cpu(item) || get(item, torch.dtype).ptr() != dtype || ask(item, torch.is_contiguous).ptr() != Py_True)
      refuse(item, "read");
    field = reinterpret_cast<T*>(address(item));
  }

  void take(py::handle item, Dropout& field) {
    Seed seed;
    double rate;
    read(item.cast<py::tuple>(), seed, rate);
    field = dropout_of(seed, rate);
  }

  void take(py::handle item, DType& field) { field = DType(item.cast<int>()); }
  void take(py::handle item, Activation& field) { field = Activation(item.cast<int>()); }

  template <class T>
  void take(py::handle item, T& field) {
    field = item.cast<T>();
  }

  int threads_;
  std::vector<py::object> copies_;
  std::vector<Block> large_outputs_;
};

}  // namespace pk
