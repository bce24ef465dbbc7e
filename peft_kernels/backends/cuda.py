"""The CUDA extension, which holds the kernels for decoding: loading it, and handing tensors to it."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from peft_kernels.backends import tracing

DEVICE_TYPE = "cuda"
MOST_TOKENS = 64  # beyond these, tensor cores are worth their launches
NO_KERNEL = "it has no kernel for this op; the GPU kernels are in 'triton'"


@functools.cache
def extension() -> ModuleType:
    return importlib.import_module("peft_kernels._cuda")


@functools.cache
def fault() -> str | None:
    """Why the extension cannot be used, or None."""
    try:
        extension()
    except ImportError:
        return "the CUDA extension is missing; put nvcc on the PATH and reinstall peft_kernels"
    return "this torch is built for AMD GPUs" if torch.version.hip is not None else None


def obstacle(sequences: int, length: int, widths: Sequence[int], *tensors: Tensor | None) -> str | None:
    """Why a call is not one for these kernels, or None. `tensors` are those that could want a gradient."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return "its kernels are for decoding, and have no gradient"
    if length != 1 or sequences > MOST_TOKENS:
        return f"its kernels are for decoding: one token in each of up to {MOST_TOKENS} rows"
    return "its kernels take widths that are multiples of 8" if any(width % 8 for width in widths) else None


def dense(tensor: Tensor | None) -> Tensor | None:
    """With rows on 16 bytes, where their width allows."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def run(kernel: str, like: Tensor, *arguments: object) -> None:
    """On torch's current stream, so that the launch keeps its place among torch's, and can be captured."""
    tracing.give_up()  # the arguments hold addresses
    with torch.cuda.device(like.device):
        getattr(extension(), kernel)(like.device.index, torch.cuda.current_stream().cuda_stream, arguments)
