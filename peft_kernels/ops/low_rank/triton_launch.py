"""Launching the Triton low-rank kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import Tile
from peft_kernels.backends.triton_runtime import addressable, block, cdiv, launch, precision, processors
from peft_kernels.ops.low_rank import triton_narrow as narrow
from peft_kernels.ops.low_rank import triton_wide as wide
from peft_kernels.ops.low_rank.call import Call, Grads, Saved
from peft_kernels.ops.low_rank.triton_blocks import Matrix, Spec

NARROW_RANK = 64  # the largest rank that stays in registers
MAX_PARTS = 4  # more parts of hidden's gradient than this are summed once, not by every band that reads them
PROGRAMS_PER_PROCESSOR = 2


def matrix(tensor: Tensor) -> Matrix:
    tensor = addressable(tensor)
    return Matrix(tensor, tensor.stride(0))


def optional(tensor: Tensor | None) -> Matrix | None:
    return None if tensor is None else matrix(tensor)


class _Launcher:
    def __init__(self, call: Call, saved: Saved) -> None:
        self.call = call
        self.rows, self.rank = call.x.shape[0], call.down.shape[0]
        padding = call.hidden_width - self.rank  # rows of 30 elements would be loaded one element at a time
        self.x, self.down = matrix(call.x), matrix(call.down)
        self.up = matrix(F.pad(call.up, (0, padding)) if padding else call.up)
        self.hidden = matrix(saved.hidden)
        self.middle = (  # what `activate` and `activate_backward` take
            self.rows, call.scale, self.hidden, matrix(saved.preact) if call.keeps_preact else None,
            call.seed, rng.half_threshold(call.dropout), 1 / (1 - call.dropout),
        )  # fmt: skip

    def options(self, tile: Tile) -> dict[str, Any]:
        call = self.call
        spec = Spec(
            IN=call.x.shape[1], OUT=call.up.shape[0], R=self.rank, RW=call.hidden_width, BR=block(self.rank),
            BM=tile.rows, BN=tile.cols, BK=tile.depth,
            ACTIVATION=call.activation, DROPOUT=call.seed is not None, PRECISION=precision(call.x.dtype),
        )  # fmt: skip
        return {"S": spec, **tile.options}

    def over_tiles(self, name: str, kernel: Any, cols: int, *arguments: Any) -> None:
        """Run one program for each tile of a [rows, cols] matrix."""

        def run(tile: Tile) -> None:
            start(kernel, cdiv(self.rows, tile.rows) * cdiv(cols, tile.cols))(*arguments, **self.options(tile))

        launch(name, self.rank, self.call.x, run)


def bands_and_slots(tile: Tile, wide: Tensor, programs_each: int = 1) -> tuple[int, int]:
    """How the columns and the rows of a wide tensor are shared out, for a sum over its rows."""
    bands = cdiv(wide.shape[1], tile.cols)
    slots = max(PROGRAMS_PER_PROCESSOR * processors(wide.device) // (bands * programs_each), 1)
    return bands, min(slots, cdiv(wide.shape[0], tile.rows))


def parts_of(grad: Tensor | None, slots: int) -> Tensor | None:
    return None if grad is None else grad.new_empty(slots, grad.numel(), dtype=torch.float32)


def sum_parts(
    parts: Sequence[Tensor | None], grads: Sequence[Tensor | None], scale: float, rank: int, like: Tensor
) -> None:
    """Of down, up and their biases, in that order. A gradient without parts stays as it is."""
    sums = [
        None if part is None else narrow.Sum(part, grad, part.shape[1]) for part, grad in zip(parts, grads, strict=True)
    ]
    down_slots, up_slots = (next((len(part) for part in parts[side::2] if part is not None), 0) for side in (0, 1))
    present = [index for index, one in enumerate(sums) if one is not None]

    def run(tile: Tile) -> None:
        across = cdiv(max(one.size for one in sums if one is not None), tile.cols)
        start(narrow.low_rank_sum_parts, across, present[-1] + 1)(
            *sums, down_slots, up_slots, scale, tile.rows, tile.cols, **tile.options
        )

    if present:
        launch("low_rank_sum_parts", min(rank, NARROW_RANK), like, run)


def forward(call: Call, out: Tensor, saved: Saved) -> None:
    on = _Launcher(call, saved)
    down_bias, up_bias = (None if b is None else b.contiguous() for b in (call.down_bias, call.up_bias))
    ending = (up_bias, on.x if call.adds_x else optional(call.residual), matrix(out))
    if on.rank <= NARROW_RANK:
        on.over_tiles(
            "low_rank_forward", narrow.low_rank_forward, 1, on.x, on.down, on.up, down_bias, *ending, *on.middle
        )
    else:
        on.over_tiles("low_rank_down", wide.low_rank_down, call.hidden_width, on.x, on.down, down_bias, *on.middle)
        on.over_tiles("low_rank_up", wide.low_rank_up, call.up.shape[0], on.hidden, on.up, *ending, on.rows, call.scale)


def _narrow_backward(on: _Launcher, d_out: Matrix, grads: Grads) -> None:
    call, x = on.call, on.call.x

    def up_side(tile: Tile) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        bands, slots = bands_and_slots(tile, d_out.ptr)
        d_hidden = (
            x.new_empty(bands, on.rows, call.hidden_width, dtype=torch.float32) if grads.needs_hidden_grad else None
        )
        parts = d_hidden, parts_of(grads.up, slots), parts_of(grads.up_bias, slots)
        start(narrow.low_rank_up_grad, bands, slots)(d_out, on.up, on.hidden, on.rows, *parts, **on.options(tile))
        return parts

    d_hidden, up_parts, up_bias_parts = launch("low_rank_up_grad", on.rank, x, up_side)
    down_parts, down_bias_parts = None, None
    if d_hidden is not None:
        few = d_hidden if d_hidden.shape[0] <= MAX_PARTS else d_hidden.sum(0, keepdim=True)

        def down_side(tile: Tile) -> tuple[Tensor | None, Tensor | None]:
            bands, slots = bands_and_slots(tile, x)
            parts = parts_of(grads.down, slots), parts_of(grads.down_bias, slots)
            start(narrow.low_rank_down_grad, bands, slots)(
                few, on.x, on.down, d_out if call.adds_x else None, optional(grads.x), *parts, *on.middle,
                PARTS=few.shape[0], **on.options(tile),
            )  # fmt: skip
            return parts

        down_parts, down_bias_parts = launch("low_rank_down_grad", on.rank, x, down_side)

    sum_parts((down_parts, up_parts, down_bias_parts, up_bias_parts), grads[1:], call.scale, on.rank, x)


def _wide_backward(on: _Launcher, d_out: Matrix, grads: Grads) -> None:
    """Products that need no ending go to the vendor's library."""
    call, x, hidden = on.call, on.x.ptr, on.hidden.ptr
    d_y = d_out.ptr.to(x.dtype)
    if grads.up is not None:
        padded = grads.up if on.rank == call.hidden_width else x.new_empty(call.up.shape[0], call.hidden_width)
        padded.addmm_(d_y.T, hidden, beta=0, alpha=call.scale)
        if padded is not grads.up:
            grads.up.copy_(padded[:, : on.rank])
    d_z = torch.empty_like(hidden)

    def hidden_grad(tile: Tile) -> tuple[Any, Any]:
        slots = cdiv(on.rows, tile.rows)
        parts = parts_of(grads.down_bias, slots), parts_of(grads.up_bias, slots)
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
    if grads.down is not None:
        torch.mm(d_z.T, x, out=grads.down)
    if grads.down_bias is not None and down_parts is not None:
        grads.down_bias.copy_(down_parts.sum(0))


def backward(call: Call, d_out: Tensor, saved: Saved, grads: Grads) -> None:
    on = _Launcher(call, saved)
    (_narrow_backward if on.rank <= NARROW_RANK else _wide_backward)(on, matrix(d_out), grads)
