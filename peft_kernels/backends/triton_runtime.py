"""What every Triton launcher needs: the right device, a tile that fits, and tensors a kernel can address."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from peft_kernels.backends import tiles, trust, tuning
from peft_kernels.backends.tiles import Tile

# Offsets inside a tile are int32, and a tile has at most 512 rows. Every other offset is int64.
MAX_ROW_STRIDE = 1 << 21
VECTOR = 8  # half-precision elements in a 16-byte load
PROCESSORS_WITHOUT_A_GPU = 2

Result = TypeVar("Result")


def cdiv(a: int, b: int) -> int:
    # triton.cdiv and triton.next_power_of_2 are constexpr functions, microseconds slower on the host.
    return -(-a // b)


def block(size: int) -> int:
    """The smallest tile edge that holds `size` and that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


@functools.cache
def architecture(device: torch.device) -> str:
    if triton.knobs.runtime.interpret:
        return "interpreter"
    target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


def processors(device: torch.device) -> int:
    """How many programs run at once, roughly; it decides how finely a reduction is split."""
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else PROCESSORS_WITHOUT_A_GPU
    )


def precision(dtype: torch.dtype) -> str:
    """`tl.dot`'s input precision, following torch's own setting for float32 products."""
    allowed = dtype == torch.float32 and trust.allows_tf32()
    return "tf32" if allowed and torch.version.hip is None else "ieee"


def addressable(tensor: Tensor) -> Tensor:
    """The tensor itself where its rows are dense, close together and as aligned as their width; else a copy.

    Kernels rely on this: where the width is a multiple of VECTOR, so is every stride.
    """
    *outer, last = tensor.stride()
    aligned = tensor.shape[-1] % VECTOR or not (tensor.data_ptr() % 16 or any(s % VECTOR for s in outer))
    if last == 1 and outer[-1] <= MAX_ROW_STRIDE and aligned:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def on_device(like: Tensor) -> contextlib.AbstractContextManager[object]:
    elsewhere = like.is_cuda and like.device.index != torch.cuda.current_device()
    return torch.cuda.device(like.device) if elsewhere else contextlib.nullcontext()


def tile_for(kernel: str, width: int, like: Tensor) -> Tile:
    tuned = tuning.table(like.device)["tiles"]
    if tuned and (found := tuned.get(tiles.key(kernel, width, like.itemsize))):
        return Tile(*found)
    return tiles.preferred(kernel, architecture(like.device), width, like.itemsize)


def launch(kernel: str, width: int, like: Tensor, run: Callable[[Tile], Result]) -> Result:
    """Call `run` on `like`'s device with the kernel's tile, or the largest smaller one that fits the GPU."""
    with on_device(like):
        for tile in tiles.shrinking(tile_for(kernel, width, like)):
            try:
                return run(tile)
            except OutOfResources as error:  # raised before anything runs
                shortage = error
    raise RuntimeError(f"no tile of {kernel} at width {width} fits this GPU: {shortage}")
