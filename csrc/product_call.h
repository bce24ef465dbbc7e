// Reading a call of a layer's product, and choosing its multiplier.
#pragma once

#include "instruction_sets.h"
#include "reader.h"

namespace pk {

// The products that this thread has made, by multiplier, and last those of them with a 4-bit weight.
inline thread_local std::array<Index, 4> product_counts;

// `may_round` is whether bfloat16's precision will do. Products of bfloat16 values are exact in any case.
inline Multiplier multiplier_for(const LayerProduct& p, const InstructionSet& set, bool may_round) {
  const bool pairs = set.bfloat16 && p.a.dtype == DType::bfloat16 && p.weight.dtype == p.a.dtype &&
                     (p.K | p.a.row | p.weight.row) % 2 == 0 && p.K <= 2 * DEEPEST_PANEL;
  if (pairs) return p.turned && p.M <= DECODING ? Multiplier::float32 : Multiplier::bfloat16;
  return may_round && set.int16 ? Multiplier::int16 : Multiplier::float32;
}

// Returns the weight's number of rows.
inline Index read_four_bit(Reader& r, const py::tuple& items, LayerProduct& p) {
  FourBit& f = p.four_bit;
  Index rows;
  r.read(items, f.codes, f.values, f.scales, f.scale_codes, f.scale_values, f.offset, f.shift, f.scale_shift, rows, p.N,
         p.weight.dtype);
  p.weight.row = p.N, p.turned = false;
  return rows;
}

inline LayerProduct product_from(Reader& r, const InstructionSet& set, const py::tuple& call) {
  LayerProduct p{};
  Index depth, rows, cols;
  bool transposes, may_round;
  py::object four_bit;
  r.read(call, input(p.a, p.M, p.K), Turnable{p.weight, depth, p.N, p.turned}, four_bit, transposes, p.bias,
         output(p.c, rows, cols), p.adds, may_round);
  if (!four_bit.is_none()) depth = read_four_bit(r, four_bit, p);
  if (transposes) std::swap(depth, p.N), p.turned = !p.turned;
  if (depth != p.K || rows != p.M || cols != p.N) {
    const py::str message("a matmul of [{}, {}] and [{}, {}] does not give [{}, {}]");
    throw py::value_error(std::string(message.format(p.M, p.K, depth, p.N, rows, cols)));
  }
  p.multiplier = multiplier_for(p, set, may_round), p.vnni = set.vnni;
  ++product_counts[int(p.multiplier)], product_counts.back() += p.four_bit.codes != nullptr;
  return p;
}

}  // namespace pk
