// The Python module of the CUDA kernels. It includes neither torch's headers nor CUDA's.
// Arguments arrive as tuples, in the order of the structs in api.h.
#include <stdexcept>
#include <string>

#include "../fields.h"
#include "api.h"

namespace {

template <class Call>
void run(const char* (*kernel)(const Call&, pk::cuda::Queue), const Call& call, int device, uintptr_t stream) {
  if (const char* error = kernel(call, {device, reinterpret_cast<void*>(stream)}))
    throw std::runtime_error(std::string("a CUDA kernel of peft_kernels could not be launched: ") + error);
}

}  // namespace

PYBIND11_MODULE(_cuda, m) {
  using namespace pk;
  m.def("gathered_low_rank", [](int device, uintptr_t stream, const py::tuple& items) {
    cuda::GatheredCall a;
    Fields::read(items, a.dtype, a.x, a.down, a.up, a.up_bias, a.residual, a.out, a.down_bias, a.ids, a.table, a.tokens,
                 a.in, a.out_width, a.adapters, a.hidden_width);
    run(cuda::gathered_low_rank, a, device, stream);
  });
  m.def("merge_prefix", [](int device, uintptr_t stream, const py::tuple& items) {
    cuda::MergeCall a;
    Fields::read(items, a.q, a.prefix_k, a.prefix_v, a.out, a.lse, a.B, a.H, a.Hkv, a.Sq, a.L, a.D, a.scale);
    run(cuda::merge_prefix, a, device, stream);
  });
  m.def("hypergrid_linear", [](int device, uintptr_t stream, const py::tuple& items) {
    cuda::GridCall a;
    Fields::read(items, a.dtype, a.x, a.weight, a.bias, a.y, a.gate, a.tokens, a.in, a.out, a.rows, a.cols);
    run(cuda::hypergrid_linear, a, device, stream);
  });
}
