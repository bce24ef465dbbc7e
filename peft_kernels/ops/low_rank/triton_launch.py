"""Launching the Triton low-rank kernels."""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import Tile
from peft_kernels.backends.triton_runtime import addressable, block, cdiv, launch, precision
from peft_kernels.ops.low_rank import triton_narrow as narrow
from peft_kernels.ops.low_rank import triton_wide as wide
from peft_kernels.ops.low_rank.call import Call, Grads, Saved
from peft_kernels.ops.low_rank.triton_blocks import Matrix, Spec
from peft_kernels.ops.low_rank.triton_parts_launch import (
    NARROW_RANK,
    Parts,
    padded,
    slots_for,
    sum_parts,
    sums,
    up_grads,
)


def dense(tensor: Tensor) -> Tensor:
    """Contiguous, and aligned for 16-byte loads."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def matrix(tensor: Tensor) -> Matrix:
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return Matrix(tensor, tensor.shape[1])
    tensor = addressable(tensor)
    return Matrix(tensor, tensor.stride(0))


def optional(tensor: Tensor | None) -> Matrix | None:
    return None if tensor is None else matrix(tensor)


def padded_up(up: Tensor) -> Tensor:
    """Rows of 30 elements would be loaded one element at a time."""
    padding = -up.shape[1] % 8
    return dense(F.pad(up, (0, padding)) if padding else up)


@functools.cache
def _constants(
    width: int, out: int, rank: int, activation: str, dropout: bool, precision: str, tile: Tile
) -> dict[str, Any]:
    spec = Spec(
        IN=width, OUT=out, R=rank, RW=padded(rank), BR=block(rank), BM=tile.rows, BN=tile.cols, BK=tile.depth,
        ACTIVATION=activation, DROPOUT=dropout, PRECISION=precision,
    )  # fmt: skip
    return {"S": spec, **tile.options}


class _Launcher:
    def __init__(self, call: Call, saved: Saved) -> None:
        (self.rows, self.width), (self.out, self.rank) = call.x.shape, call.up.shape
        if self.rank > NARROW_RANK and call.down.dtype != call.x.dtype:  # every tile would round them again
            call = call._replace(down=call.down.to(call.x.dtype), up=call.up.to(call.x.dtype))
        self.call, self.precision = call, precision(call.x.dtype)
        self.x, self.down, self.hidden = matrix(call.x), matrix(call.down), matrix(saved.hidden)
        self.up = Matrix(padded_up(call.up), padded(self.rank))
        self.middle = (  # what `activate` and `activate_backward` take
            self.rows, call.scale, self.hidden, matrix(saved.preact) if call.keeps_preact else None,
            call.seed, rng.half_threshold(call.dropout), 1 / (1 - call.dropout),
        )  # fmt: skip

    def options(self, tile: Tile) -> dict[str, Any]:
        call = self.call
        return _constants(self.width, self.out, self.rank, call.activation, call.seed is not None, self.precision, tile)

    def over_tiles(self, name: str, kernel: Any, cols: int, *arguments: Any) -> None:
        """Run one program for each tile of a [rows, cols] matrix."""

        def run(tile: Tile) -> None:
            start(kernel, cdiv(self.rows, tile.rows) * cdiv(cols, tile.cols))(*arguments, **self.options(tile))

        launch(name, self.rank, self.call.x, run)


def forward(call: Call, out: Tensor, saved: Saved) -> None:
    on = _Launcher(call, saved)
    down_bias, up_bias = [None if bias is None else dense(bias) for bias in (call.down_bias, call.up_bias)]
    ending = (up_bias, on.x if call.adds_x else optional(call.residual), matrix(out))
    if on.rank <= NARROW_RANK:
        on.over_tiles(
            "low_rank_forward", narrow.low_rank_forward, 1, on.x, on.down, on.up, down_bias, *ending, *on.middle
        )
    else:
        on.over_tiles("low_rank_down", wide.low_rank_down, call.hidden_width, on.x, on.down, down_bias, *on.middle)
        on.over_tiles("low_rank_up", wide.low_rank_up, on.out, on.hidden, on.up, *ending, on.rows, call.scale)


def _narrow_backward(on: _Launcher, d_out: Matrix, grads: Grads) -> None:
    call, x, to_x = on.call, on.call.x, grads.x is not None
    downs = [grad for grad in (grads.down, grads.down_bias) if grad is not None]
    ups = [grad for grad in (grads.up, grads.up_bias) if grad is not None]
    onward = to_x or bool(downs)
    if not (onward or ups):
        return
    wanted = on.out, on.rank, 0, onward, grads.up is not None, grads.up_bias is not None
    d_hidden, ((_, count),), up_parts = up_grads(
        (d_out,), (on.up.ptr if onward else None,), on.hidden, (wanted,), 1, on.precision, x
    )
    ends = tuple(itertools.accumulate(map(Tensor.numel, downs)))

    def down_side(tile: Tile) -> Parts | None:
        bands = cdiv(on.width, tile.cols)
        slots = slots_for(on.rows, on.rank, tile, bands, x)
        parts = x.new_empty((slots, ends[-1]), dtype=torch.float32) if ends else None
        start(narrow.low_rank_down_grad, bands, slots)(
            optional(grads.x), d_out if to_x and call.adds_x else None, None if grads.down is None else on.x,
            on.down if to_x else None, d_hidden, parts, *on.middle,
            PARTS=count, BIAS=grads.down_bias is not None, **on.options(tile),
        )  # fmt: skip
        return None if parts is None else Parts(parts, ends)

    down_parts = launch("low_rank_down_grad", on.rank, x, down_side) if onward else None
    sum_parts(sums(down_parts, downs, [1.0] * len(downs)), sums(up_parts, ups, [call.scale] * len(ups)), on.rank, x)


def _parts_of(grad: Tensor | None, slots: int) -> Tensor | None:
    return None if grad is None else grad.new_empty(slots, grad.numel(), dtype=torch.float32)


def _wide_backward(on: _Launcher, d_out: Matrix, grads: Grads) -> None:
    """Products that need no ending go to the vendor's library."""
    call, x, hidden = on.call, on.x.ptr, on.hidden.ptr
    d_y = d_out.ptr.to(x.dtype)
    if grads.up is not None:
        in_place = on.rank == call.hidden_width and grads.up.dtype == x.dtype
        d_up = grads.up if in_place else x.new_empty(on.out, call.hidden_width)
        d_up.addmm_(d_y.T, hidden, beta=0, alpha=call.scale)
        if not in_place:
            grads.up.copy_(d_up[:, : on.rank])
    d_z = torch.empty_like(hidden)

    def hidden_grad(tile: Tile) -> tuple[Any, Any]:
        slots = cdiv(on.rows, tile.rows)
        parts = _parts_of(grads.down_bias, slots), _parts_of(grads.up_bias, slots)
        start(wide.low_rank_hidden_grad, slots * cdiv(call.hidden_width, tile.cols))(
            matrix(d_y), on.up, matrix(d_z), *parts, *on.middle, **on.options(tile)
        )
        return parts

    down_parts, up_parts = (
        launch("low_rank_hidden_grad", on.rank, x, hidden_grad) if grads.needs_hidden_grad else (None, d_y)
    )
    if grads.up_bias is not None:
        torch.mul(up_parts.sum(0, dtype=torch.float32), call.scale, out=grads.up_bias)
    d_z = d_z[:, : on.rank]
    if grads.x is not None and call.adds_x:
        torch.addmm(d_y, d_z, call.down, out=grads.x)
    elif grads.x is not None:
        torch.mm(d_z, call.down, out=grads.x)
    if grads.down is not None and grads.down.dtype == x.dtype:
        torch.mm(d_z.T, x, out=grads.down)
    elif grads.down is not None:
        grads.down.copy_(d_z.T @ x)
    if grads.down_bias is not None and down_parts is not None:
        grads.down_bias.copy_(down_parts.sum(0))


def backward(call: Call, d_out: Tensor, saved: Saved, grads: Grads) -> None:
    on = _Launcher(call, saved)
    (_narrow_backward if on.rank <= NARROW_RANK else _wide_backward)(on, matrix(d_out), grads)
