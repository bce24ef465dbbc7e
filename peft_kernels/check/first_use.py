"""The small case with which each GPU kernel is checked at its first use."""

import importlib
from dataclasses import replace
from typing import Any

import torch

from peft_kernels.backends.trust import Variant
from peft_kernels.check.block import Block
from peft_kernels.check.compare import compare, evaluate
from peft_kernels.check.problems import Activate, AddNorm, Attention, Gathered, Grid, Lora, Loss, LowRank, Problem, Rope

GROSS = 8  # times the tolerance rule's allowance. This looks for wrong kernels; `peft-kernels check` applies the rule

_ATTENTION = Attention("", heads=4, kv_heads=2, queries=150, size=64, prefix=30, causal=True)
_LORA = Lora("", rows=150, width=192, outs=(160,), dropouts=(0.1,))
# For a call whose widths are not known. A variant changes the first, and has no dropout unless it says so.
_CASES: dict[str, tuple[Problem, ...]] = {
    "prefix_attention": (replace(_ATTENTION, mask="right", dropout=0.1, route="single"),),
    "prefix_attention by the vendor route": (replace(_ATTENTION, route="vendor"),),
    "low_rank": tuple(LowRank("", rows=150, width=192, rank=n, activation="gelu", dropout=0.1) for n in (16, 96)),
    "lora_linear": (_LORA,),
    "lora_linear by the single route": (replace(_LORA, route="single"),),
    "hypergrid_linear": (Grid("", length=40, width=192, grid=(5, 8)),),
    "gathered_low_rank": (Gathered("", dropout=0.1),),
    "activate": (Activate("", width=320, dropout=0.1),),
    "add_norm": (AddNorm("", width=320, dropout=0.1),),
    "rope": (Rope("", norm=True),),
    "linear_cross_entropy": (Loss("", rows=4, width=48, classes=33_000, smoothing=0.1),),  # several chunks
}
_DECODING: dict[str, Problem] = {
    "prefix_attention": replace(_ATTENTION, queries=1, keys=70),
    "hypergrid_linear": Grid("", length=1, width=192, grid=(5, 16)),
    "gathered_low_rank": Gathered("", length=1),
}


def _cases(kernel: str, backend: str, variant: Variant) -> tuple[Any, ...]:
    if backend == "cuda":
        return (_DECODING[kernel],)
    if not variant:
        return _CASES[kernel]
    fields: dict[str, Any] = dict(variant)
    if kernel == Block.op:
        return (Block("", **fields),)
    first: Any = _CASES[kernel][0]
    return (replace(first, **({"dropout": 0.0} if hasattr(first, "dropout") else {}) | fields),)


def probe(kernel: str, backend: str, device: torch.device, dtype: torch.dtype, variant: Variant = ()) -> str | None:
    problems = _cases(kernel, backend, variant)
    if backend == "triton":
        compiling = importlib.import_module("peft_kernels.backends.compiling")  # Triton may be missing elsewhere
        compiling.in_parallel(
            lambda: [evaluate(p.run, p.inputs(device, dtype), backend, dtype) for p in problems], device
        )
    for problem in problems:
        for verdict in compare(problem, backend, device, dtype):
            if not verdict.share <= GROSS:
                return f"{verdict.tensor} is off by {verdict.error:.2g}, and {verdict.allowed:.2g} is allowed"
    return None
