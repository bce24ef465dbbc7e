"""What the processor multiplies fast, as far as the chosen instruction set lets it."""

import functools
import math
from typing import NamedTuple

import torch

from peft_kernels.backends import native

_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


class Processor(NamedTuple):
    lacks: frozenset[torch.dtype]  # the half-precision dtypes for which it has no instructions
    most_float32_rows: float  # for which our matmul is ahead of the vendor's
    int16: bool  # whether nothing of the vendor's is faster than our 16-bit integers


@functools.cache
def _described(name: str | None) -> Processor:
    found, sets = torch.cpu.get_capabilities(), native.all_instruction_sets() if name else {}
    capped = name is not None and name != native.instruction_sets()[0]
    lacks = frozenset(dtype for dtype, own in _INSTRUCTIONS.items() if capped or not any(map(found.get, own)))
    if name is None or not name.startswith("avx"):
        return Processor(lacks, 0, False)
    rows = (math.inf if name.startswith("avx512") else 768) if str(found.get("cpu_name")).startswith("AMD") else 0
    return Processor(lacks, rows, sets[name].int16 and (capped or not found.get("amx_bf16")))


def current() -> Processor:
    return _described(None if native.fault() else native.instruction_set())


def rounds_float32() -> bool:
    """Whether `torch.set_float32_matmul_precision("medium")` is in force, and we have a use for it."""
    return torch.backends.mkldnn.matmul.fp32_precision == "bf16" and current().int16  # type: ignore[attr-defined]
