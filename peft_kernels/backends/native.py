"""The C++ extension: loading it, choosing its instruction set, and calling it.

The extension takes tensors as they are. It copies an input whose last axis is not dense, and refuses such an output or
another device. It trusts their shapes and dtypes, which the op has checked.
"""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from peft_kernels.backends import tracing

ISA_VARIABLE = "PEFT_KERNELS_CPU_ISA"
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.bool: 3}  # as in csrc/cpu/api.h

View = tuple[int, int, int, int, int]  # address, dtype code, and the strides of up to three outer axes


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


class InstructionSet(NamedTuple):
    int16: bool  # whether it has a matmul in integers
    is_variant: bool  # of another, with the same kernels and other optional instructions


@functools.cache
def all_instruction_sets() -> dict[str, InstructionSet]:
    """Those that this build and this processor both have, fastest first."""
    return {name: InstructionSet(*fields) for name, fields in extension().instruction_sets().items()}


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Without the variants."""
    return tuple(name for name, own in all_instruction_sets().items() if not own.is_variant)


def instruction_set() -> str:
    return extension().instruction_set(ISA_VARIABLE)


def described(tensor: Tensor) -> View:
    """For the CUDA extension, which takes addresses. Axes align at the end; one of size 1 broadcasts."""
    shape, strides, outer = tensor.shape, tensor.stride(), [0, 0, 0]
    for axis in range(1 - len(shape), 0):
        if shape[axis - 1] != 1:
            outer[axis] = strides[axis - 1]
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], outer[0], outer[1], outer[2]


def run(kernel: str, *arguments: Sequence[object]) -> None:
    """`arguments` are as csrc/bindings.cpp reads them. A dropout is a pair of its seed, or None, and its rate."""
    module = extension()
    # The thread count is passed because a new Python thread does not inherit OpenMP's.
    function, isa, threads = getattr(module, kernel), module.instruction_set(ISA_VARIABLE), torch.get_num_threads()
    if (recorder := tracing.thread.recorder) is None:
        function(isa, threads, *arguments)
        return
    with recorder.launching(function, isa, threads, *map(_with_layouts, arguments)):
        function(isa, threads, *arguments)


def _with_layouts(value: object) -> object:
    if isinstance(value, Tensor):
        return value, extension().layout(value)
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_with_layouts, value))
    return value
