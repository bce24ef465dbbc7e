"""Which of the CPU's matmuls a pass makes, and noting that for `explain`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from peft_kernels.backends import native, processor
from peft_kernels.models.patch.context import current
from peft_kernels.models.patch.hf_compat import CACHE_NAMES, Arguments

_MULTIPLIERS = ("float32", "bfloat16", "int16 blocks")  # as in csrc/cpu/api.h
_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


def decodes(args: tuple[object, ...], kwargs: Arguments) -> bool:
    """Whether a call brings a cache, and one new token for each row."""
    if torch.is_grad_enabled() or all(kwargs.get(name) is None for name in CACHE_NAMES):
        return False
    given = [value for value in (*map(kwargs.get, _INPUTS), *args[:1]) if isinstance(value, Tensor)]
    return len(given) > 0 and given[0].dim() > 1 and given[0].shape[1] == 1


@torch.compiler.assume_constant_result
def _allows_integers(is_half: bool) -> bool:
    has_them = native.fault() is None and native.all_instruction_sets()[native.instruction_set()].int16
    return has_them and (is_half or processor.rounds_float32())


def is_decoding(x: Tensor) -> bool:
    """Whether this matmul stays in floats for that reason: quantising its weight would take longer than it does."""
    return current().decodes and x.is_cpu and _allows_integers(x.itemsize == 2 or torch.is_autocast_enabled("cpu"))


class Matmuls(NamedTuple):
    """The extension's running counts: by multiplier, and last of 4-bit weights."""

    before: list[int]
    after: list[int]
    instruction_set: str

    def __str__(self) -> str:
        *counts, four_bit = (after - before for before, after in zip(self.before, self.after, strict=True))
        if not any(counts):
            return "matmuls: PyTorch's, in the last eager call"
        ours = " and ".join(f"{count:,} in {name}" for count, name in zip(counts, _MULTIPLIERS, strict=True) if count)
        unpacked = f", {four_bit:,} of them on 4-bit weights" if four_bit else ""
        return f"matmuls: {ours} on {self.instruction_set} in the last eager call{unpacked}; any others were PyTorch's"


def counted(call: Callable[[], object]) -> tuple[object, Matmuls | None]:
    if native.fault():
        return call(), None
    counts = native.extension().product_counts
    before, result = counts(), call()
    return result, Matmuls(before, after := counts(), native.instruction_set() if after != before else "")
