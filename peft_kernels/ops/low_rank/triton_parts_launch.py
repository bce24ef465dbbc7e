"""Launching the kernels of `triton_parts.py`, and sharing out a sum over rows."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import Tile
from peft_kernels.backends.triton_runtime import block, cdiv, launch, processors
from peft_kernels.ops.low_rank.triton_blocks import Matrix, Spec
from peft_kernels.ops.low_rank.triton_parts import MAX_PARTS, Sums, Ups, low_rank_sum_parts, low_rank_up_grad

NARROW_RANK = 64  # the largest rank that stays in registers
PROGRAMS_PER_PROCESSOR = 3
MAX_PART_COLUMNS = 256  # of one projection's parts of hidden's gradient together

# A projection's output width, rank and first column in hidden, and which of hidden, up and bias want a gradient.
Wanted = tuple[int, int, int, bool, bool, bool]


def padded(rank: int) -> int:
    return (rank + 7) // 8 * 8


def rank_block(rank: int) -> int:
    return min(block(rank), NARROW_RANK)


def slots_for(rows: int, rank: int, tile: Tile, programs_each: int, like: Tensor) -> int:
    """Into how many parts a sum over rows is split: enough to fill the GPU, with about as many tiles in each.

    Once every processor has a program, the parts stay below half the bytes of the half-precision rows that they sum.
    """
    tiles, count = cdiv(rows, tile.rows), processors(like.device)
    slots = min(cdiv(PROGRAMS_PER_PROCESSOR * count, programs_each), rows // (4 * rank))
    return cdiv(tiles, cdiv(tiles, max(slots, cdiv(count, programs_each))))


class _Plan(NamedTuple):
    programs: int  # for each slot
    hidden_width: int  # of all parts of hidden's gradient
    places: tuple[tuple[int, int], ...]
    ends: tuple[int, ...]
    constants: dict[str, Any]


@functools.cache
def _plan(wanted: tuple[Wanted, ...], terms: int, precision: str, tile: Tile) -> _Plan:
    widest, rank = (max(one[axis] for one in wanted) for axis in (0, 1))
    most = max(min(MAX_PARTS.value, MAX_PART_COLUMNS // padded(rank)), 1)
    each, spans, width, ends = [], 0, 0, [0]
    for out, r, first, *wants in wanted:
        span = tile.cols * min(cdiv(widest, most * tile.cols), cdiv(out, tile.cols))
        count, starts = cdiv(out, span), [width if wants[0] else -1]
        for size, want in zip((out * r, out), wants[1:], strict=True):
            starts.append(ends[-1] if want else -1)
            ends += [ends[-1] + size] * want
        each.append((out, r, padded(r), first, spans, count, span, *starts))
        spans, width = spans + count, width + wants[0] * count * padded(r)
    spec = Spec(R=rank, BR=rank_block(rank), BM=tile.rows, BN=tile.cols, PRECISION=precision, TERMS=terms)
    ups = Ups(*zip(*each, strict=True))
    constants = {"S": spec, "UPS": ups, "WIDTH": ends[-1], **tile.options}
    places = tuple(zip(ups.D_HIDDEN, ups.SPANS, strict=True))
    return _Plan(spans * cdiv(rank, NARROW_RANK), width, places, tuple(ends[1:]), constants)


class Parts(NamedTuple):
    """Of some weights' gradients."""

    values: Tensor  # [slots, ends[-1]]
    ends: tuple[int, ...]


def up_grads(
    d_outs: tuple[Matrix, ...], ups: tuple[Tensor | None, ...], hidden: Matrix, wanted: tuple[Wanted, ...],
    terms: int, precision: str, like: Tensor,
) -> tuple[Matrix | None, tuple[tuple[int, int], ...], Parts | None]:  # fmt: skip
    """The parts of hidden's gradient, each projection's first column and number of parts there, and the parts of the
    wanted gradients of each up and its bias. All are short of their scale."""
    rows, rank = like.shape[0], max([one[1] for one in wanted])

    def run(tile: Tile) -> tuple[Matrix | None, tuple[tuple[int, int], ...], Parts | None]:
        programs, width, places, ends, constants = _plan(wanted, terms, precision, tile)
        slots = slots_for(rows, rank, tile, programs, like)
        d_hidden = Matrix(like.new_empty((rows, width), dtype=torch.float32), width) if width else None
        parts = like.new_empty((slots, ends[-1]), dtype=torch.float32) if ends else None
        start(low_rank_up_grad, programs, slots)(d_outs, ups, hidden, rows, d_hidden, parts, **constants)
        return d_hidden, places, None if parts is None else Parts(parts, ends)

    return launch("low_rank_up_grad", min(rank, NARROW_RANK) * terms, like, run)


def sums(parts: Parts | None, totals: list[Tensor], factors: list[float]) -> Sums | None:
    return None if parts is None else Sums(parts.values, tuple(totals), parts.ends, tuple(factors))


def sum_parts(down: Sums | None, up: Sums | None, rank: int, like: Tensor) -> None:
    down_slots, down_width = (0, 0) if down is None else down.p_parts.shape
    up_slots, up_width = (0, 0) if up is None else up.p_parts.shape

    def run(tile: Tile) -> None:
        start(low_rank_sum_parts, cdiv(down_width, tile.cols) + cdiv(up_width, tile.cols))(
            down, up, down_slots, up_slots, tile.rows, tile.cols, math.gcd(4, down_width, up_width), **tile.options
        )

    if down_slots or up_slots:
        launch("low_rank_sum_parts", min(rank, NARROW_RANK), like, run)
