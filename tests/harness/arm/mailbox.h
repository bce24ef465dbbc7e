// A kernel's call on its way from this machine's bindings to the Arm kernels under qemu. Both lay structs out alike,
// and map one file at one address, so pointers hold. The call lies at its start, and a pipe says when.
#pragma once

#include <cstring>
#include <type_traits>

#include "cpu/api.h"

constexpr uintptr_t ARENA = 0x200000000000, ARENA_BYTES = 1ul << 32;  // as in tests/harness/emulator.py
constexpr size_t SLOT = 4096;                                         // bytes for each argument

template <class Visit>
void for_each_kernel(Visit visit) {
  using K = pk::Kernels;
  auto all = [&](auto... members) {
    static_assert(sizeof...(members) * sizeof(void*) == sizeof(K), "a kernel is missing");
    unsigned char number = 0;
    (visit(number++, members), ...);
  };
#define PK_MEMBER(name) std::integral_constant<decltype(&K::name), &K::name>()
  all(PK_MEMBER(attention_forward), PK_MEMBER(attention_backward), PK_MEMBER(low_rank_forward),
      PK_MEMBER(low_rank_backward), PK_MEMBER(lora_forward), PK_MEMBER(lora_backward), PK_MEMBER(hypergrid_forward),
      PK_MEMBER(hypergrid_backward), PK_MEMBER(activate_forward), PK_MEMBER(activate_backward),
      PK_MEMBER(add_norm_forward), PK_MEMBER(add_norm_backward), PK_MEMBER(rope_forward), PK_MEMBER(rope_backward),
      PK_MEMBER(cross_entropy_forward), PK_MEMBER(cross_entropy_finish), PK_MEMBER(cross_entropy_backward),
      PK_MEMBER(product), PK_MEMBER(unpack_weight), PK_MEMBER(gathered_through), PK_MEMBER(gathered_weight_grad));
}
