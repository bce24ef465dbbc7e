"""Fused kernels for adapting Hugging Face models."""

import importlib
from typing import TYPE_CHECKING, Any

from peft_kernels import nn, ops
from peft_kernels.backends.choice import BackendError, FallbackWarning, use_backend
from peft_kernels.methods import MAM, Delta, Houlsby, HyperGrid, ParallelAdapter, Prefix, SequentialAdapter

if TYPE_CHECKING:
    from peft_kernels.models import Family, Stack, SubLayer, adapt, explain, fuse, register_family, unfuse

__version__ = "0.1.0"

__all__ = [
    "MAM",
    "BackendError",
    "Delta",
    "FallbackWarning",
    "Family",
    "Houlsby",
    "HyperGrid",
    "ParallelAdapter",
    "Prefix",
    "SequentialAdapter",
    "Stack",
    "SubLayer",
    "adapt",
    "explain",
    "fuse",
    "nn",
    "ops",
    "register_family",
    "unfuse",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    # transformers takes seconds to import, and a user of the ops alone never needs it.
    if name in __all__:
        return getattr(importlib.import_module("peft_kernels.models"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
