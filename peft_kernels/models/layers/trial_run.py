"""Running a model that may not be fused yet, to measure something, without leaving a trace on it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from peft_kernels.backends.choice import requested_backend
from peft_kernels.models.layers.dequantise import REPACKS
from peft_kernels.ops import products


class _OurMatmuls(TorchFunctionMode):
    """On a CPU without instructions for a model's dtype, PyTorch's would take minutes."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is F.linear and not kwargs and len(args) == 3:
            x, weight, _ = args
            plain = type(x) is Tensor and type(weight) is nn.Parameter and x.is_cpu and x.dtype == weight.dtype
            if plain and weight.shape[1:] == x.shape[-1:] and x.itemsize == 2 and products.may_take(x.dtype):
                return products.linear(*args)
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def trial_run(model: nn.Module) -> Iterator[None]:
    """In evaluation mode, and without gradients unless they are enabled inside."""
    repacking = [module for module in model.modules() if getattr(module, REPACKS, False)]
    try:
        for module in repacking:
            setattr(module, REPACKS, False)
        with evaluating(model), contextlib.nullcontext() if requested_backend() == "reference" else _OurMatmuls():
            yield
    finally:
        for module in repacking:
            setattr(module, REPACKS, True)
