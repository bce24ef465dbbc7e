"""The dropout mask of `rng.py`, inside a Triton kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.backends import rng

PREFIX_COLUMN = tl.constexpr(rng.PREFIX_COLUMN)
_MIX_1 = tl.constexpr(rng.MIX_1)
_MIX_2 = tl.constexpr(rng.MIX_2)
_COLUMN_SALT = tl.constexpr(rng.COLUMN_SALT)


class Stream(NamedTuple):
    row: tl.tensor
    col: tl.tensor
    threshold: tl.tensor


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_1
    x = (x ^ (x >> 15)) * _MIX_2
    return x ^ (x >> 16)


@triton.jit
def open_stream(p_seed: tl.tensor, stream: tl.tensor, half_threshold: tl.tensor, ON: tl.constexpr) -> Stream:
    """A stream's keys. With dropout off there is no seed to read, and the result goes unused."""
    index = tl.cast(stream, tl.uint32)
    row, col = index, index
    if ON:
        seed = tl.load(p_seed)
        low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
        row = _mix(_mix(low + index) ^ high)
        col = _mix(_mix(high + index + _COLUMN_SALT) ^ low)
    return Stream(row, col, tl.cast(half_threshold, tl.uint32) << 1)


@triton.jit
def keep_mask(stream: Stream, o_row: tl.tensor, o_col: tl.tensor) -> tl.tensor:
    """True where an element is kept; `o_row` and `o_col` are a tile's edges, [n, 1] and [1, m]."""
    row_key = _mix(stream.row + o_row.to(tl.uint32)) | 1
    col_key = _mix(stream.col + o_col.to(tl.uint32)) | 1
    return row_key * col_key >= stream.threshold
