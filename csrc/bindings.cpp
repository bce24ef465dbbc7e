// The Python module. It includes no torch header, so it works with every torch build.
// Arguments arrive as tuples, in the order of the structs in cpu/api.h.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <tuple>
#include <vector>

#include "fields.h"

namespace pk {

namespace portable {
extern const Kernels kernels;
}
#if defined(__x86_64__)
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
#endif

namespace {

// Those that this processor can run, fastest first.
const std::vector<const Kernels*>& supported() {
  static const auto found = [] {
    std::vector<const Kernels*> sets;
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C came earlier
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
      sets.push_back(&avx512::kernels);
    if (has_avx2) sets.push_back(&avx2::kernels);
#endif
    sets.push_back(&portable::kernels);
    return sets;
  }();
  return found;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Kernels* kernels : supported())
    if (name == kernels->name) return *kernels;
  throw py::value_error("this processor cannot run the instruction set '" + name + "'");
}

Attention attention_from(const py::tuple& items) {
  Attention a;
  Fields::read(items, a.q, a.k, a.v, a.prefix_k, a.prefix_v, a.mask, a.bias, a.cu_q, a.cu_k, a.sequences, a.H, a.Hkv,
               a.Sq, a.Sk, a.L, a.D, a.behind, a.ahead, a.scale, a.softcap, a.dropout, a.chunks, a.splits, a.out, a.lse,
               a.gate);
  return a;
}

LowRank low_rank_from(const py::tuple& items) {
  LowRank a;
  Fields::read(items, a.x, a.down, a.up, a.hidden, a.preact, a.rows, a.in, a.out, a.rank, a.hidden_width, a.scale,
               a.activation, a.dropout);
  return a;
}

HyperGrid hypergrid_from(const py::tuple& items) {
  HyperGrid a;
  Fields::read(items, a.x, a.weight, a.gate, a.offsets, a.tokens, a.in, a.out, a.sequences, a.rows, a.cols);
  return a;
}

Activate activate_from(const py::tuple& items) {
  Activate a;
  Fields::read(items, a.x, a.up, a.rows, a.cols, a.activation, a.dropout);
  return a;
}

Norm norm_from(const py::tuple& items) {
  Norm a;
  Fields::read(items, a.sum, a.weight, a.rows, a.cols, a.eps, a.rms, a.dropout);
  return a;
}

Gathered gathered_from(const py::tuple& items) {
  Gathered a;
  Fields::read(items, a.ids, a.table, a.sequences, a.length, a.adapters, a.hidden_width, a.dropout);
  return a;
}

// `read_own(items, projection)` reads the fields that belong to one kernel.
template <class ReadOwn>
void read_projections(const py::list& all, Lora& a, ReadOwn read_own) {
  if (Index(all.size()) > MAX_PROJECTIONS) throw py::value_error("too many projections");
  for (size_t i = 0; i < all.size(); ++i) {
    const auto [shared, own] = all[i].cast<std::pair<py::tuple, py::tuple>>();
    Projection& p = a.projections[i];
    Fields::read(shared, p.down, p.up, p.hidden, p.out, p.rank, p.hidden_width, p.scale, p.dropout);
    read_own(own, p);
  }
}

template <class Kernel, class... Arguments>
void without_gil(Kernel kernel, const Arguments&... arguments) {
  py::gil_scoped_release released;
  kernel(arguments...);
}

}  // namespace
}  // namespace pk

PYBIND11_MODULE(_C, m) {
  using namespace pk;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported()) names.emplace_back(kernels->name);
    return names;
  });
  m.def("expect_writes", [](const std::vector<std::pair<uintptr_t, uintptr_t>>& ranges, int threads) {
    std::vector<Block> blocks;
    for (const auto& [begin, end] : ranges) blocks.push_back({begin, end});
    without_gil(expect_writes, blocks.data(), Index(blocks.size()), threads);
  });
  m.def("attention_forward", [](const std::string& isa, int threads, const py::tuple& call) {
    without_gil(kernels_for(isa).attention_forward, attention_from(call), threads);
  });
  m.def("attention_backward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& grads) {
    AttentionGrads g;
    Fields::read(grads, g.d_out, g.d_gate, g.d_q, g.d_k, g.d_v, g.d_prefix_k, g.d_prefix_v, g.d_bias, g.partial);
    without_gil(kernels_for(isa).attention_backward, attention_from(call), g, threads);
  });
  m.def("low_rank_forward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& output) {
    LowRankOutput o;
    Fields::read(output, o.down_bias, o.up_bias, o.residual, o.out);
    without_gil(kernels_for(isa).low_rank_forward, low_rank_from(call), o, threads);
  });
  m.def("low_rank_backward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& grads) {
    LowRankGrads g;
    Fields::read(grads, g.d_out, g.adds_x, g.d_x, g.d_down, g.d_up, g.d_down_bias, g.d_up_bias);
    without_gil(kernels_for(isa).low_rank_backward, low_rank_from(call), g, threads);
  });
  m.def("lora_forward", [](const std::string& isa, int threads, const py::tuple& call, const py::list& projections) {
    Lora a{};
    Fields::read(call, a.x, a.rows, a.in);
    read_projections(projections, a,
                     [](const py::tuple& own, Projection& p) { Fields::read(own, p.y, p.bias, p.base); });
    without_gil(kernels_for(isa).lora_forward, a, threads);
  });
  m.def("lora_backward", [](const std::string& isa, int threads, const py::tuple& call, const py::list& projections) {
    Lora a{};
    Fields::read(call, a.x, a.rows, a.in, a.d_x);
    read_projections(projections, a,
                     [](const py::tuple& own, Projection& p) { Fields::read(own, p.d_y, p.d_bias, p.d_down, p.d_up); });
    without_gil(kernels_for(isa).lora_backward, a, threads);
  });
  m.def("hypergrid_forward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& output) {
    Tensor bias, y;
    Fields::read(output, bias, y);
    without_gil(kernels_for(isa).hypergrid_forward, hypergrid_from(call), bias, y, threads);
  });
  m.def("hypergrid_backward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& grads) {
    HyperGridGrads g;
    Fields::read(grads, g.d_y, g.d_x, g.d_weight, g.d_gate);
    without_gil(kernels_for(isa).hypergrid_backward, hypergrid_from(call), g, threads);
  });
  m.def("activate_forward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& output) {
    Tensor out;
    Fields::read(output, out);
    without_gil(kernels_for(isa).activate_forward, activate_from(call), out, threads);
  });
  m.def("activate_backward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& grads) {
    ActivateGrads g;
    Fields::read(grads, g.d_out, g.d_x, g.d_up);
    without_gil(kernels_for(isa).activate_backward, activate_from(call), g, threads);
  });
  m.def("add_norm_forward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& output) {
    NormOutput o;
    Fields::read(output, o.x, o.residual, o.bias, o.out);
    without_gil(kernels_for(isa).add_norm_forward, norm_from(call), o, threads);
  });
  m.def("add_norm_backward", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& grads) {
    NormGrads g;
    Fields::read(grads, g.d_out, g.d_sum, g.d_x, g.parts, g.slots);
    without_gil(kernels_for(isa).add_norm_backward, norm_from(call), g, threads);
  });
  m.def("gathered_through", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& pass) {
    GatheredPass p;
    Fields::read(pass, p.from, p.first, p.second, p.to, p.up_bias, p.residual, p.preact, p.hidden, p.down_bias, p.width,
                 p.out_width, p.backward);
    without_gil(kernels_for(isa).gathered_through, gathered_from(call), p, threads);
  });
  m.def("gathered_weight_grad", [](const std::string& isa, int threads, const py::tuple& call, const py::tuple& grad) {
    GatheredGrad g;
    Fields::read(grad, g.thin, g.wide, g.grad, g.width, g.drops);
    without_gil(kernels_for(isa).gathered_weight_grad, gathered_from(call), g, threads);
  });
  m.def("product", [](const std::string& isa, int threads, const py::tuple& call) {
    LayerProduct p;
    Fields::read(call, p.a, p.weight, p.c, p.M, p.K, p.N, p.turned, p.adds);
    without_gil(kernels_for(isa).product, p, threads);
  });
}
