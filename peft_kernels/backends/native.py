"""The C++ extension: loading it, choosing its instruction set, and describing tensors to it.

The extension has no torch headers and trusts what it is given, so every tensor crosses through `view`,
after the op has checked shapes, dtypes and devices.
"""

import functools
import importlib
import os
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from peft_kernels.backends import rng

ISA_VARIABLE = "PEFT_KERNELS_CPU_ISA"
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3}  # as in csrc/cpu/api.h

View = tuple[int, int, int, int, int]  # address, dtype code, and the strides of up to three outer axes
_ABSENT: View = (0, 0, 0, 0, 0)


@functools.cache
def extension() -> ModuleType:
    # torch is imported first, so the extension binds to torch's OpenMP runtime and shares its threads.
    return importlib.import_module("peft_kernels._C")


@functools.cache
def fault() -> str | None:
    """Why the extension cannot be used, or None."""
    try:
        extension()
    except ImportError as error:
        return f"the C++ extension is missing ({error}); install a C++17 compiler and reinstall peft_kernels"
    return None


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this build and this processor both have, fastest first."""
    return tuple(extension().instruction_sets())


def instruction_set() -> str:
    if not (name := os.environ.get(ISA_VARIABLE)):
        return instruction_sets()[0]
    if name not in instruction_sets():
        raise ValueError(f"{ISA_VARIABLE} is {name!r}; this machine has {', '.join(instruction_sets())}")
    return name


def unit_stride(tensor: Tensor) -> Tensor:
    """The tensor itself where its last axis is dense, which vector loads need; else a copy."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] <= 1 else tensor.contiguous()


def view(tensor: Tensor | None) -> View:
    """Describe a tensor, which the caller keeps alive. Axes align at the end; one of size 1 broadcasts."""
    if tensor is None or 0 in (shape := tensor.shape):
        return _ABSENT
    strides = tensor.stride()
    if not tensor.is_cpu or (strides[-1] != 1 and shape[-1] != 1):
        raise ValueError(f"the extension cannot read a tensor on {tensor.device} with strides {strides}")
    if (axes := len(strides)) <= 2:  # most are, and decoding notices
        return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], 0, 0, 0 if axes == 1 or shape[0] == 1 else strides[0]
    return described(tensor)


def described(tensor: Tensor) -> View:
    """On any device."""
    shape, strides, outer = tensor.shape, tensor.stride(), [0, 0, 0]
    for axis in range(1 - len(shape), 0):
        if shape[axis - 1] != 1:
            outer[axis] = strides[axis - 1]
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], outer[0], outer[1], outer[2]


def expect_writes(*tensors: Tensor | None) -> None:
    """Spare a kernel the page faults of the large, new and dense tensors that it is about to fill."""
    blocks = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if t is not None and t.nbytes >= 1 << 21]
    if blocks:
        extension().expect_writes(blocks, torch.get_num_threads())


def address(tensor: Tensor | None) -> int:
    """Of a tensor that the kernel reads as one dense array."""
    if tensor is not None and not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"the extension cannot read a tensor on {tensor.device} with strides {tensor.stride()}")
    return 0 if tensor is None else tensor.data_ptr()


def dropout(seed: Tensor | None, rate: float) -> tuple[int, int, float, bool]:
    return 0 if seed is None else int(seed), rng.half_threshold(rate), 1 / (1 - rate), seed is not None


def run(kernel: str, *arguments: Sequence[object]) -> None:
    # The thread count is passed because a new Python thread does not inherit OpenMP's.
    getattr(extension(), kernel)(instruction_set(), torch.get_num_threads(), *arguments)
