"""Which of the CPU's matmuls a pass makes, and noting that for `explain`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from peft_kernels.backends import native, processor
from peft_kernels.models.patch.context import current

_MULTIPLIERS = ("float32", "bfloat16", "int16 blocks")  # as in csrc/cpu/api.h


def is_decoding(x: Tensor) -> bool:
    """Whether x is one new token for each row, at a precision that allows integers.

    Such a matmul stays in floats, however many rows there are: quantising the weight would take longer than it does.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not (x.is_cpu and current().cached):
        return False
    rounds = x.itemsize == 2 or torch.is_autocast_enabled("cpu") or processor.rounds_float32()
    return rounds and x.dim() == 3 and x.shape[1] == 1 and processor.current().int16


class Matmuls(NamedTuple):
    """The extension's running counts: by multiplier, and last of 4-bit weights."""

    before: list[int]
    after: list[int]
    instruction_set: str

    def __str__(self) -> str:
        *counts, four_bit = (after - before for before, after in zip(self.before, self.after, strict=True))
        if not any(counts):
            return "matmuls: PyTorch's, in the last call"
        ours = " and ".join(f"{count:,} in {name}" for count, name in zip(counts, _MULTIPLIERS, strict=True) if count)
        unpacked = f", {four_bit:,} of them on 4-bit weights" if four_bit else ""
        return f"matmuls: {ours} on {self.instruction_set} in the last call{unpacked}; any others were PyTorch's"


def counted(call: Callable[[], object]) -> tuple[object, Matmuls | None]:
    if native.fault():
        return call(), None
    counts = native.extension().product_counts
    before, result = counts(), call()
    return result, Matmuls(before, after := counts(), native.instruction_set() if after != before else "")
