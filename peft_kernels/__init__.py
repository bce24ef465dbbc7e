"""Fused kernels for adapting Hugging Face models."""

import importlib
from typing import TYPE_CHECKING, Any

from peft_kernels import nn, ops, prepare
from peft_kernels.backends import trust as _trust
from peft_kernels.backends.choice import BackendError, FallbackWarning, use_backend
from peft_kernels.check import first_use as _first_use
from peft_kernels.methods import (
    MAM,
    BitFit,
    Delta,
    Houlsby,
    HyperGrid,
    LoRA,
    MultiHeadAdapter,
    ParallelAdapter,
    Pfeiffer,
    Prefix,
    Prompt,
    SequentialAdapter,
)
from peft_kernels.prepare import read_vectors

if TYPE_CHECKING:
    from peft_kernels.api import (
        CheckpointError,
        Family,
        Stack,
        SubLayer,
        adapt,
        disable_adapter,
        expand_vocab,
        explain,
        for_budget,
        from_pretrained,
        fuse,
        list_adapters,
        load,
        merge,
        noisytune,
        plot_prefix_gates,
        prefix_gates,
        register_family,
        remove_adapter,
        save,
        set_adapter,
        to_peft,
        unfuse,
    )

__version__ = "0.1.0"
_trust.probe = _first_use.probe

__all__ = [
    "MAM",
    "BackendError",
    "BitFit",
    "CheckpointError",
    "Delta",
    "FallbackWarning",
    "Family",
    "Houlsby",
    "HyperGrid",
    "LoRA",
    "MultiHeadAdapter",
    "ParallelAdapter",
    "Pfeiffer",
    "Prefix",
    "Prompt",
    "SequentialAdapter",
    "Stack",
    "SubLayer",
    "adapt",
    "disable_adapter",
    "expand_vocab",
    "explain",
    "for_budget",
    "from_pretrained",
    "fuse",
    "list_adapters",
    "load",
    "merge",
    "nn",
    "noisytune",
    "ops",
    "plot_prefix_gates",
    "prefix_gates",
    "prepare",
    "read_vectors",
    "register_family",
    "remove_adapter",
    "save",
    "set_adapter",
    "to_peft",
    "unfuse",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    # transformers takes seconds to import, and a user of the ops alone never needs it.
    if name in __all__:
        return getattr(importlib.import_module("peft_kernels.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
