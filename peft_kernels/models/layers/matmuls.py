"""Noting which of the CPU's matmuls a pass made, for `explain`."""

from collections.abc import Callable
from typing import NamedTuple

from peft_kernels.backends import native

_MULTIPLIERS = ("float32", "bfloat16", "int16 blocks")  # as in csrc/cpu/api.h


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
