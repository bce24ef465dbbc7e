"""A Triton driver for a GPU that is not there: kernels compile through a real call's launch path, and never run."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from peft_kernels.backends import choice, triton_runtime

# The target, and the shared memory that one block may have there.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


class _Driver:
    def __init__(self, name: str, device: object) -> None:
        (self.target, shared), self.device = TARGETS[name], device
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared},
            load_binary=lambda *args: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> object:
        return self.device  # Triton keys its compiled kernels by this

    def get_current_stream(self, device: object) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *args: None


@contextlib.contextmanager
def stub_driver(name: str, fresh: bool = False) -> Iterator[None]:
    """Inside, the triton backend takes CPU tensors. With `fresh`, no kernel is loaded yet, as in a new process."""
    with (
        contextlib.ExitStack() as stack,
        mock.patch.object(triton.runtime.driver, "_active", _Driver(name, (name, object()) if fresh else name)),
        mock.patch.object(choice, "_triton_fault", lambda device: None),
    ):
        triton_runtime.architecture.cache_clear()
        stack.callback(triton_runtime.architecture.cache_clear)
        yield
