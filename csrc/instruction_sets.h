// Which kernels this processor can run, and which of its optional instructions they may use.
#pragma once

#include <pybind11/pybind11.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <cstdlib>
#include <string>
#include <vector>

#include "cpu/api.h"

namespace pk {

#define PK_DECLARE(name)        \
  namespace name {              \
  extern const Kernels kernels; \
  }
PK_DECLARE(portable)
PK_DECLARE(avx2)
PK_DECLARE(avx512)
PK_DECLARE(neon)

struct InstructionSet : Kernels {
  std::string name;
  bool int16, vnni, bfloat16;
  bool is_variant;  // of one with the same kernels
};

// Fastest first. "avx512" has all that the processor adds to it, and "avx2" nothing.
// The bfloat16 instructions have been measured to be faster on AMD's processors alone.
// Without VNNI, AVX-512's two ports multiply and add integers no faster than floats.
inline const std::vector<InstructionSet>& supported() {
  static const auto found = [] {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C came earlier
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      const bool vnni = __builtin_cpu_supports("avx512vnni"),
                 bfloat16 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
      sets.push_back({avx512::kernels, "avx512", vnni, vnni, bfloat16, false});
      if (vnni) sets.push_back({avx512::kernels, "avx512_vnni", true, true, false, true});
    }
    unsigned extras = 0, unused;
    if (HAS_AVX_VNNI && has_avx2 && __get_cpuid_count(7, 1, &extras, &unused, &unused, &unused) && extras >> 4 & 1)
      sets.push_back({avx2::kernels, "avx2_vnni", true, true, false, !sets.empty()});
    if (has_avx2) sets.push_back({avx2::kernels, "avx2", true, false, false, false});
#elif defined(__aarch64__)
    sets.push_back({neon::kernels, "neon", false, false, false, false});
#endif
    sets.push_back({portable::kernels, "portable", false, false, false, false});
    return sets;
  }();
  return found;
}

inline const InstructionSet& set_named(const std::string& name) {
  for (const InstructionSet& set : supported())
    if (name == set.name) return set;
  throw pybind11::value_error("this processor cannot run the instruction set '" + name + "'");
}

inline std::string instruction_set(const char* variable) {
  const char* name = std::getenv(variable);
  if (!name || !*name) return supported()[0].name;
  std::string names;
  for (const InstructionSet& set : supported()) {
    if (name == set.name) return name;
    names += (names.empty() ? "" : ", ") + set.name;
  }
  throw pybind11::value_error(std::string(variable) + " is '" + name + "'; this machine has " + names);
}

}  // namespace pk
