"""What every Triton launcher needs: the right device, a tile that fits, and tensors a kernel can address."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from peft_kernels.backends import tiles, tracing, trust, tuning
from peft_kernels.backends.tiles import Tile

# Offsets inside a tile are int32, and a tile has at most 512 rows. Every other offset is int64.
MAX_ROW_STRIDE = 1 << 21
VECTOR = 8  # half-precision elements in a 16-byte load
PROCESSORS_WITHOUT_A_GPU = 2

Result = TypeVar("Result")
_HERE = contextlib.nullcontext()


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


def warps(threads: int, like: Tensor) -> int:
    """For a kernel whose loads are 16 bytes wide only with so many threads. AMD's warps have 64."""
    return threads // (64 if architecture(like.device).startswith("gfx") else 32)


@functools.cache
def _multiprocessors(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else None


def processors(device: torch.device) -> int:
    """How many programs run at once, roughly; it decides how finely a reduction is split."""
    return _multiprocessors(device) or PROCESSORS_WITHOUT_A_GPU


def precision(dtype: torch.dtype) -> str:
    """`tl.dot`'s input precision, following torch's own setting for float32 products."""
    allowed = dtype == torch.float32 and trust.allows_tf32()
    return "tf32" if allowed and torch.version.hip is None else "ieee"


def addressable(tensor: Tensor) -> Tensor:
    """The tensor itself where its rows are dense, close together and as aligned as their width; else a copy.

    Kernels rely on this: where the width is a multiple of VECTOR, so is every stride.
    """
    strides = tensor.stride()
    aligned = not (tensor.data_ptr() % 16 or math.gcd(*strides[:-1]) % VECTOR) or tensor.shape[-1] % VECTOR
    if strides[-1] == 1 and strides[-2] <= MAX_ROW_STRIDE and aligned:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def on_device(like: Tensor) -> contextlib.AbstractContextManager[object]:
    elsewhere = like.is_cuda and like.get_device() != torch.cuda.current_device()
    if elsewhere:
        tracing.give_up()
    return torch.cuda.device(like.device) if elsewhere else _HERE


def tile_for(kernel: str, width: int, like: Tensor) -> Tile:
    device = like.device
    tuned = tuning.table(device)["tiles"]
    if tuned and (found := tuned.get(tiles.key(kernel, width, like.itemsize))):
        return Tile(*found)
    return tiles.preferred(kernel, architecture(device), width, like.itemsize)


def launch(kernel: str, width: int, like: Tensor, run: Callable[[Tile], Result]) -> Result:
    """Call `run` on `like`'s device with the kernel's tile, or the largest smaller one that fits the GPU."""
    if (context := on_device(like)) is not _HERE:
        with context:
            return launch(kernel, width, like, run)
    tile: Tile | None = tile_for(kernel, width, like)
    while tile is not None:
        try:
            return run(tile)
        except OutOfResources as error:  # raised before anything runs
            tile, shortage = tiles.smaller(tile), str(error)
    raise RuntimeError(f"no tile of {kernel} at width {width} fits this GPU: {shortage}")
