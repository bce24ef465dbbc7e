"""Methods as data: a `Delta` is one change to a model, and a preset is one or several of them."""

from collections.abc import Iterable

from peft_kernels.methods.delta import Delta
from peft_kernels.methods.hypergrid import HyperGrid
from peft_kernels.methods.others import BitFit, Prompt
from peft_kernels.methods.presets import (
    MAM,
    Houlsby,
    LoRA,
    MultiHeadAdapter,
    ParallelAdapter,
    Pfeiffer,
    Prefix,
    Preset,
    SequentialAdapter,
)
from peft_kernels.methods.scope import Primitive

__all__ = [
    "MAM",
    "BitFit",
    "Delta",
    "Houlsby",
    "HyperGrid",
    "LoRA",
    "Method",
    "MultiHeadAdapter",
    "ParallelAdapter",
    "Pfeiffer",
    "Prefix",
    "Primitive",
    "Prompt",
    "SequentialAdapter",
    "primitives",
]

Method = Primitive | Preset


def primitives(methods: Iterable[Method]) -> tuple[Primitive, ...]:
    """With each preset replaced by what it stands for."""
    found: list[Primitive] = []
    for method in methods:
        if not isinstance(method, Method):
            hint = f"; call it, as in {method.__name__}()" if isinstance(method, type) else ""
            raise TypeError(f"a method must be a Delta or a preset such as MAM(), not {method!r}{hint}")
        found += method.deltas if isinstance(method, Preset) else [method]
    return tuple(found)
