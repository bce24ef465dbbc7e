"""Checking the offsets of packed sequences, without making the host wait for the GPU in every layer."""

import itertools

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from peft_kernels.ops.arguments import check_tensor

_passed = WeakTensorKeyDictionary()  # offsets on an accelerator -> (version, total) when last checked


def check_values(name: str, offsets: Tensor, total: int) -> None:
    """Raise unless the offsets rise from 0 to `total`. A tensor on a GPU is read once until it changes."""
    if offsets.is_meta or (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    state = (None if offsets.is_inference() else offsets._version, total)
    if not offsets.is_cpu and _passed.get(offsets) == state:
        return
    values = offsets.tolist()
    if values[0] != 0 or values[-1] != total:
        raise ValueError(f"{name} runs from {values[0]} to {values[-1]}; it must run from 0 to the length, {total}")
    for before, after in itertools.pairwise(values):
        if after < before:
            raise ValueError(f"{name} falls from {before} to {after}; it must hold rising offsets, not lengths")
    if not offsets.is_cpu:
        _passed[offsets] = state


def checked_offsets(cu_seqlens: Tensor, cu_seqlens_k: Tensor | None, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets of the queries and of the keys, as dense int32."""
    if q.shape[0] != 1:
        raise ValueError(f"cu_seqlens describes sequences packed into one row, but q has a batch of {q.shape[0]}")
    if cu_seqlens_k is None:
        if q.shape[2] != k.shape[2]:
            raise ValueError(f"there are {q.shape[2]} queries and {k.shape[2]} keys, so cu_seqlens_k is needed too")
        cu_seqlens_k = cu_seqlens
    for name, offsets, total in (("cu_seqlens", cu_seqlens, q.shape[2]), ("cu_seqlens_k", cu_seqlens_k, k.shape[2])):
        check_tensor(name, offsets, q.device, (torch.int32, torch.int64))
        if offsets.dim() != 1 or offsets.shape[0] < 2 or offsets.shape != cu_seqlens.shape:
            raise ValueError(f"{name} has shape {list(offsets.shape)}; for N sequences it must be [N + 1]")
        if not torch.compiler.is_compiling():
            check_values(name, offsets, total)
    return cu_seqlens.int().contiguous(), cu_seqlens_k.int().contiguous()
