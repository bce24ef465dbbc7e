// Runs under qemu: for each byte on its input, calls that NEON kernel, and answers with a byte.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "mailbox.h"

namespace pk::neon {
extern const Kernels kernels;
}

template <class... Argument, size_t... I>
void call(void (*kernel)(Argument...), std::index_sequence<I...>) {
  kernel(*reinterpret_cast<std::decay_t<Argument>*>(ARENA + I * SLOT)...);
}

template <class... Argument>
void call(void (*kernel)(Argument...)) {
  call(kernel, std::index_sequence_for<Argument...>());
}

int main(int, char** arguments) {
  const int file = std::atoi(arguments[1]);
  if (mmap((void*)ARENA, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != (void*)ARENA) return 1;
  for (unsigned char wanted; read(0, &wanted, 1) == 1;) {
    for_each_kernel([=](unsigned char number, auto member) {
      if (number == wanted) call(pk::neon::kernels.*member.value);
    });
    if (write(1, &wanted, 1) != 1) return 1;
  }
}
