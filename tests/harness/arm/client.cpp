// Takes the kernels' place beside csrc/bindings.cpp, and sends each call to the server.
#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>

#include "mailbox.h"

namespace {

int requests, answers;

template <class Member, class... Argument>
void send(Argument... arguments) {
  char* slot = reinterpret_cast<char*>(ARENA);
  static_assert(((sizeof arguments <= SLOT) && ...));
  ((std::memcpy(slot, &arguments, sizeof arguments), slot += SLOT), ...);
  for_each_kernel([](unsigned char number, auto member) {
    if (std::is_same_v<decltype(member), Member> &&
        (write(requests, &number, 1) != 1 || read(answers, &number, 1) != 1))
      throw std::runtime_error("the kernel ended its process under qemu");
  });
}

pk::Kernels senders() {
  pk::Kernels all;
  for_each_kernel([&](unsigned char, auto member) { all.*member.value = send<decltype(member)>; });
  return all;
}

}  // namespace

extern "C" bool connect_to_server(int file, int to, int from) {
  requests = to, answers = from;
  return mmap((void*)ARENA, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) == (void*)ARENA;
}

namespace pk {
namespace portable {
extern const Kernels kernels = senders();
}
namespace avx2 {
extern const Kernels kernels{};
}
namespace avx512 {
extern const Kernels kernels{};
}
}  // namespace pk
