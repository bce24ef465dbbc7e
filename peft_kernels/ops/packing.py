"""Checking the offsets of packed sequences, without making the host wait for the GPU in every layer."""

import itertools

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from peft_kernels.ops.arguments import check_tensor

_passed = WeakTensorKeyDictionary()  # offsets on an accelerator -> (version, total) when last checked


def version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def is_readable(tensor: Tensor) -> bool:
    return not (tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))


def _state(offsets: Tensor, total: int) -> tuple[int | None, int]:
    return version(offsets), total


def vouch_for(offsets: Tensor, total: int) -> Tensor:
    """For offsets that the host has made, and need not read back."""
    if not offsets.is_cpu:
        _passed[offsets] = _state(offsets, total)
    return offsets


def check_values(name: str, offsets: Tensor, total: int) -> None:
    """Raise unless the offsets rise from 0 to `total`. A tensor on a GPU is read once until it changes."""
    if not is_readable(offsets):
        return
    if not offsets.is_cpu and _passed.get(offsets) == _state(offsets, total):
        return
    values = offsets.tolist()
    if values[0] != 0 or values[-1] != total:
        raise ValueError(f"{name} runs from {values[0]} to {values[-1]}; it must run from 0 to the length, {total}")
    for before, after in itertools.pairwise(values):
        if after < before:
            raise ValueError(f"{name} falls from {before} to {after}; it must hold rising offsets, not lengths")
    vouch_for(offsets, total)


def checked_offsets(name: str, offsets: Tensor, device: torch.device, total: int) -> Tensor:
    """The offsets as dense int32."""
    check_tensor(name, offsets, device, (torch.int32, torch.int64))
    if offsets.dim() != 1 or offsets.shape[0] < 2:
        raise ValueError(f"{name} has shape {list(offsets.shape)}; for N sequences it must be [N + 1]")
    if not torch.compiler.is_compiling():
        check_values(name, offsets, total)
    return offsets.int().contiguous()
