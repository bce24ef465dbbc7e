// The Python module. It includes no torch header, so it works with every torch build.
// A kernel's function takes the instruction set, the number of threads, and tuples of tensors and options.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <string>
#include <vector>

#include "instruction_sets.h"
#include "product_call.h"
#include "reader.h"

namespace pk {

namespace {

using Set = const InstructionSet&;

// A compiled graph has not checked them, and the kernels would follow them out of bounds.
void check_offsets(const char* name, const int32_t* offsets, Index sequences, Index total) {
  const auto refuse = [name](const char* message, auto... numbers) {
    throw py::value_error(std::string(py::str(message).format(name, numbers...)));
  };
  if (offsets && (offsets[0] != 0 || offsets[sequences] != total))
    refuse("{} runs from {} to {}; it must run from 0 to the length, {}", offsets[0], offsets[sequences], total);
  for (Index i = 0; offsets && i < sequences; ++i)
    if (offsets[i + 1] < offsets[i])
      refuse("{} falls from {} to {}; it must hold rising offsets, not lengths", offsets[i], offsets[i + 1]);
}

void check_shared(const Attention& a) {
  for (Index n = 0, most = 0; a.shared && n < a.sequences; ++n) {
    if (a.shared[n] < 0 || a.shared[n] > most) {
      const py::str message("shared_lengths[{}] is {}, but the sequence before has {} keys");
      throw py::value_error(std::string(message.format(n, a.shared[n], most)));
    }
    most = Index(a.shared[n]) + a.cu_k[n + 1] - a.cu_k[n];
  }
}

Attention attention_from(Reader& r, Set set, const py::tuple& items, bool forward) {
  Attention a;
  r.read(items, input(a.q, a.H, a.Sq, a.D), input(a.k, a.Hkv, a.Sk, a.D), a.v, input(a.prefix_k, a.L, a.D), a.prefix_v,
         a.mask, a.bias, a.cu_q, a.cu_k, a.shared, a.sequences, a.behind, a.ahead, a.scale, a.softcap, a.dropout,
         a.chunks, a.splits, output_if(forward, a.out), a.lse, a.gate);
  check_offsets("cu_seqlens", a.cu_q, a.sequences, a.Sq);
  check_offsets("cu_seqlens_k", a.cu_k, a.sequences, a.Sk);
  check_shared(a);
  // In short sequences, rounding to pairs costs more than it saves. The kernel divides by the scale.
  const Index least = 64 * (a.cu_q ? a.sequences : 1);
  const bool is_long = a.Sq * a.H >= least * a.Hkv && a.Sk >= least;
  a.in_pairs = set.bfloat16 && a.q.dtype == DType::bfloat16 && is_long && std::fabs(a.scale) > 0x1p-20f;
  return a;
}

// Float32 adapters keep their precision.
bool takes_pairs(Set set, const Tensor& x, const Tensor& down, Index rank) {
  constexpr Index LEAST_RANK = 16;  // below it, memory is the limit
  return set.bfloat16 && x.dtype == DType::bfloat16 && down.dtype == x.dtype && rank >= LEAST_RANK;
}

LowRank low_rank_from(Reader& r, Set set, const py::tuple& items, bool forward) {
  LowRank a;
  r.read(items, input(a.x, a.rows, a.in), a.down, input(a.up, a.out, a.rank),
         output_if(forward, a.hidden, a.hidden_width), output_if(forward, a.preact), a.scale, a.activation, a.dropout);
  a.in_pairs = takes_pairs(set, a.x, a.down, a.rank);
  return a;
}

HyperGrid hypergrid_from(Reader& r, const py::tuple& items) {
  HyperGrid a;
  r.read(items, input(a.x, a.tokens, a.in), input(a.weight, a.out, a.in), a.gate, a.offsets, a.sequences, a.rows,
         a.cols);
  return a;
}

Activate activate_from(Reader& r, const py::tuple& items) {
  Activate a;
  r.read(items, input(a.x, a.rows, a.cols), a.up, a.activation, a.dropout);
  return a;
}

Norm norm_from(Reader& r, const py::tuple& items) {
  Norm a;
  Seed seed;
  double rate;
  r.read(items, a.weight, seed, rate, a.eps, a.rms, a.shift);
  a.dropout = dropout_of(seed, rate);
  return a;
}

Rope rope_from(Reader& r, const py::tuple& items) {
  Rope a;
  r.read(items, input(a.input.q, a.rows, a.q_width), input(a.input.k, a.k_width), input(a.cos, a.positions, a.size),
         a.sin, a.weights.q, a.weights.k, a.size, a.eps, a.shift);
  return a;
}

CrossEntropy cross_entropy_from(Reader& r, const py::tuple& items) {
  CrossEntropy a;
  r.read(items, a.labels, a.rows, a.classes, a.smoothing, a.softcap);
  return a;
}

Chunk chunk_from(Reader& r, const py::tuple& items) {
  Chunk c;
  r.read(items, output(c.logits), c.count, c.first);
  return c;
}

Running running_from(Reader& r, const py::tuple& items) {
  Running state;
  r.read(items, state.stats, output(state.mean, state.width), state.part);
  return state;
}

Gathered gathered_from(Reader& r, const py::tuple& items) {
  Gathered a;
  r.read(items, a.ids, a.table, a.sequences, a.length, a.adapters, a.hidden_width, a.dropout);
  return a;
}

// `read_own(items, projection)` reads the fields that belong to one kernel. The projections' columns lie side by side
// in `hidden`.
template <class ReadOwn>
void read_projections(Reader& r, Set set, const py::list& all, Tensor hidden, Lora& a, ReadOwn read_own) {
  if (Index(all.size()) > MAX_PROJECTIONS) throw py::value_error("too many projections");
  for (size_t i = 0; i < all.size(); ++i) {
    Projection& p = a.projections[i];
    py::tuple own;
    r.read(all[i].cast<py::tuple>(), p.down, input(p.up, p.out, p.rank), p.hidden_width, p.scale, p.dropout, own);
    read_own(own, p);
    p.hidden = hidden;
    if (hidden.data) hidden.data += p.hidden_width * bytes_of(hidden.dtype);
  }
  a.in_pairs = takes_pairs(set, a.x, a.projections[0].down, a.projections[0].rank);
}

// Defines a kernel's function, whose `body` takes a reader, the instruction set's kernels, and the arguments.
template <class... Arguments>
void define(py::module_& m, const char* name, void (*body)(Reader&, Set, Arguments...)) {
  m.def(name, [body](const std::string& isa, int threads, Arguments... arguments) {
    Reader reader(threads);
    body(reader, set_named(isa), arguments...);
  });
}

}  // namespace
}  // namespace pk

PYBIND11_MODULE(_C, m) {
  using namespace pk;
  using Items = const py::tuple&;
  load_torch();
  m.def("instruction_sets", [] {
    py::dict sets;
    for (Set set : supported()) sets[set.name.c_str()] = py::make_tuple(set.int16, set.is_variant);
    return sets;
  });
  m.def("instruction_set", instruction_set);
  m.def("layout", Reader::layout);
  const auto def = [&](const char* name, auto body) { define(m, name, +body); };
  def("attention_forward",
      [](Reader& r, Set set, Items call) { r.run(set.attention_forward, attention_from(r, set, call, true)); });
  def("attention_backward", [](Reader& r, Set set, Items call, Items grads) {
    AttentionGrads g;
    r.read(grads, g.d_out, g.d_gate, output(g.d_q), output(g.d_k), output(g.d_v), output(g.d_prefix_k),
           output(g.d_prefix_v), output(g.d_bias), g.partial);
    r.run(set.attention_backward, attention_from(r, set, call, false), g);
  });
  def("low_rank_forward", [](Reader& r, Set set, Items call, Items rest) {
    LowRankOutput o;
    r.read(rest, o.down_bias, o.up_bias, o.residual, output(o.out));
    r.run(set.low_rank_forward, low_rank_from(r, set, call, true), o);
  });
  def("low_rank_backward", [](Reader& r, Set set, Items call, Items grads) {
    LowRankGrads g;
    r.read(grads, g.d_out, g.adds_x, output(g.d_x), output(g.d_down), output(g.d_up), output(g.d_down_bias),
           output(g.d_up_bias));
    r.run(set.low_rank_backward, low_rank_from(r, set, call, false), g);
  });
  def("lora_forward", [](Reader& r, Set set, Items call, const py::list& projections) {
    Lora a{};
    Tensor hidden;
    r.read(call, input(a.x, a.rows, a.in), output(hidden));
    read_projections(r, set, projections, hidden, a,
                     [&](Items own, Projection& p) { r.read(own, output(p.y), p.bias, p.base); });
    r.run(set.lora_forward, a);
  });
  def("lora_backward", [](Reader& r, Set set, Items call, const py::list& projections) {
    Lora a{};
    Tensor hidden;
    r.read(call, input(a.x, a.rows, a.in), hidden, output(a.d_x), a.addend);
    read_projections(r, set, projections, hidden, a, [&](Items own, Projection& p) {
      r.read(own, p.d_y, output(p.d_bias), output(p.d_down), output(p.d_up));
    });
    r.run(set.lora_backward, a);
  });
  def("hypergrid_forward", [](Reader& r, Set set, Items call, Items rest) {
    Tensor bias, y;
    r.read(rest, bias, output(y));
    r.run(set.hypergrid_forward, hypergrid_from(r, call), bias, y);
  });
  def("hypergrid_backward", [](Reader& r, Set set, Items call, Items grads) {
    HyperGridGrads g;
    r.read(grads, g.d_y, output(g.d_x), output(g.d_weight), g.d_gate);
    r.run(set.hypergrid_backward, hypergrid_from(r, call), g);
  });
  def("activate_forward", [](Reader& r, Set set, Items call, Items rest) {
    Tensor out;
    r.read(rest, output(out));
    r.run(set.activate_forward, activate_from(r, call), out);
  });
  def("activate_backward", [](Reader& r, Set set, Items call, Items grads) {
    ActivateGrads g;
    r.read(grads, g.d_out, output(g.d_x), output(g.d_up));
    r.run(set.activate_backward, activate_from(r, call), g);
  });
  def("add_norm_forward", [](Reader& r, Set set, Items norm, Items rest) {
    Norm a = norm_from(r, norm);
    NormOutput o;
    r.read(rest, input(o.x, a.rows, a.cols), o.residual, o.bias, output(a.sum), output(o.out));
    r.run(set.add_norm_forward, a, o);
  });
  def("add_norm_backward", [](Reader& r, Set set, Items norm, Items rest) {
    Norm a = norm_from(r, norm);
    NormGrads g;
    r.read(rest, input(a.sum, a.rows, a.cols), g.d_out, g.addend, output(g.d_sum), output(g.d_x), output(g.parts),
           g.slots);
    r.run(set.add_norm_backward, a, g);
  });
  def("rope_forward", [](Reader& r, Set set, Items call, Items rest) {
    QueryKey out;
    r.read(rest, output(out.q), output(out.k));
    r.run(set.rope_forward, rope_from(r, call), out);
  });
  def("rope_backward", [](Reader& r, Set set, Items call, Items rest) {
    QueryKey d_out, grads;
    r.read(rest, d_out.q, d_out.k, output(grads.q), output(grads.k));
    r.run(set.rope_backward, rope_from(r, call), d_out, grads);
  });
  def("cross_entropy_forward", [](Reader& r, Set set, Items call, Items chunk, Items running, Items rest) {
    Tensor slopes;
    r.read(rest, output(slopes));
    r.run(set.cross_entropy_forward, cross_entropy_from(r, call), chunk_from(r, chunk), running_from(r, running),
          slopes);
  });
  def("cross_entropy_finish", [](Reader& r, Set set, Items call, Items running, Items rest) {
    LossOutput o;
    r.read(rest, o.weight, o.spread, o.losses, o.lse);
    r.run(set.cross_entropy_finish, cross_entropy_from(r, call), running_from(r, running), o);
  });
  def("cross_entropy_backward", [](Reader& r, Set set, Items call, Items chunk, Items rest) {
    const float *lse, *d_losses;
    r.read(rest, lse, d_losses);
    r.run(set.cross_entropy_backward, cross_entropy_from(r, call), chunk_from(r, chunk), lse, d_losses);
  });
  def("gathered_through", [](Reader& r, Set set, Items call, Items pass) {
    GatheredPass p;
    r.read(pass, p.from, input(p.first, p.width), input(p.second, p.out_width), output(p.to), p.preact, p.hidden,
           p.backward, p.down_bias, p.up_bias, p.residual);
    r.run(set.gathered_through, gathered_from(r, call), p);
  });
  def("gathered_weight_grad", [](Reader& r, Set set, Items call, Items grad) {
    GatheredGrad g;
    r.read(grad, g.thin, g.wide, output(g.grad, g.width), g.drops);
    r.run(set.gathered_weight_grad, gathered_from(r, call), g);
  });
  def("product", [](Reader& r, Set set, Items call) { r.run(set.product, product_from(r, set, call)); });
  def("unpack_weight", [](Reader& r, Set set, Items weight, Items rest) {
    LayerProduct p{};
    Index first;
    r.read(rest, first, output(p.c, p.M, p.K));
    if (const Index rows = read_four_bit(r, weight, p); first < 0 || first + p.M > rows || p.K != p.N)
      throw py::value_error("the weight has no such rows");
    r.run(set.unpack_weight, p, first);
  });
  m.def("product_counts", [] { return product_counts; });
}
