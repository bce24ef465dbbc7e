"""The cpu backend with its NEON kernels, which run under qemu. `make test-arm` builds the two ends.

Each call's tensors are copied to memory that both processes share, and back.
"""

import atexit
import ctypes
import importlib.util
import os
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from peft_kernels.backends import native

BUILT = Path(__file__).parents[2] / "build" / "arm"
ARENA, ARENA_BYTES, MAILBOX = 0x200000000000, 1 << 32, 1 << 16  # as in arm/mailbox.h


class Copies:
    """Of one call."""

    def __init__(self):
        self.end, self.storages = ARENA + MAILBOX, {}

    def _copy_of(self, storage):
        if (key := (storage.data_ptr(), size := storage.nbytes())) not in self.storages:
            assert self.end + size <= ARENA + ARENA_BYTES
            self.storages[key] = self.end, storage
            ctypes.memmove(self.end, *key)
            self.end += size // 64 * 64 + 64
        return self.storages[key][0]

    def moved(self, value):
        """The bindings ask a tensor about itself through Python, so this much of one is enough."""
        if isinstance(value, tuple | list):
            return (tuple if isinstance(value, tuple) else list)(map(self.moved, value))
        if not isinstance(value, torch.Tensor) or not value.is_cpu:
            return value
        address = self._copy_of(value.untyped_storage()) + value.storage_offset() * value.itemsize
        own = {name: getattr(value, name) for name in ("dtype", "device", "shape", "stride", "is_cpu", "is_contiguous")}
        return SimpleNamespace(**own, data_ptr=lambda: address, contiguous=lambda: self.moved(value.contiguous()))

    def move_back(self):
        for (address, size), (copy, _) in self.storages.items():
            ctypes.memmove(address, copy, size)


def _call(kernel, instruction_set, threads, *arguments):
    assert instruction_set == "neon"
    kernel("portable", threads, *(copies := Copies()).moved(arguments))  # the client stands under that name
    copies.move_back()


def install():
    os.ftruncate(file := os.memfd_create("arena"), ARENA_BYTES)
    command = ["qemu-aarch64", "-cpu", "cortex-a57", BUILT / "server", str(file)]  # the oldest that has all of NEON
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[file])
    atexit.register(server.communicate)
    connect = ctypes.CDLL(BUILT / "client.so").connect_to_server
    connect.restype = ctypes.c_bool
    assert connect(file, server.stdin.fileno(), server.stdout.fileno())
    client = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_C", BUILT / "client.so"))
    client.__spec__.loader.exec_module(client)
    own = {"instruction_sets": lambda: {"neon": (False, False)}, "instruction_set": lambda variable: "neon"}
    own |= {"layout": client.layout, "product_counts": client.product_counts}
    kernels = {name: partial(_call, getattr(client, name)) for name in dir(client) if not name.startswith("_")}
    module = SimpleNamespace(**kernels | own)
    native.extension = lambda: module
    for cached in (native.instruction_sets, native.all_instruction_sets):
        cached.cache_clear()
