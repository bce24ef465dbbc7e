"""Methods as data: a `Delta` is one change to a model, and a preset is one or several of them."""

from peft_kernels.methods.delta import Delta
from peft_kernels.methods.hypergrid import HyperGrid
from peft_kernels.methods.presets import MAM, Houlsby, Method, ParallelAdapter, Prefix, SequentialAdapter

__all__ = ["MAM", "Delta", "Houlsby", "HyperGrid", "Method", "ParallelAdapter", "Prefix", "SequentialAdapter"]
