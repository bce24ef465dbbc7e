"""Running a planned function of kernels by its trace, under all the settings that a backend's launchers read."""

import functools
import importlib
from collections.abc import Callable, Hashable

import torch

from peft_kernels.backends import native, processor, tracing
from peft_kernels.backends.tracing import Tensors


@functools.cache
def _triton_settings() -> Callable[[], Hashable | None]:
    return importlib.import_module("peft_kernels.backends.handles").settings  # late, since Triton may be missing


def run(backend: str, key: Hashable, function: Callable[..., Tensors], tensors: Tensors) -> Tensors:
    """As `tracing.run`."""
    if backend == "cpu":
        settings = native.instruction_set(), torch.get_num_threads(), processor.rounds_float32()
        return tracing.run((key, settings, len(tensors)), function, tensors, False)
    if backend == "triton" and (own := _triton_settings()()) is not None:
        return tracing.run((key, own, len(tensors)), function, tensors, True)
    return function(*tensors)
