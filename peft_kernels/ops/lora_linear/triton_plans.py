"""The grids and constants of the Triton LoRA kernels, worked out once for each kind of layer."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from peft_kernels.backends import rng
from peft_kernels.backends.tiles import Tile
from peft_kernels.backends.triton_runtime import block, cdiv
from peft_kernels.ops.lora_linear.triton_kernels import Sides
from peft_kernels.ops.low_rank.triton_blocks import Spec
from peft_kernels.ops.low_rank.triton_parts import Ups
from peft_kernels.ops.low_rank.triton_parts_launch import NARROW_RANK, padded, rank_block
from peft_kernels.ops.low_rank.triton_terms import ROUNDED

_cached = functools.lru_cache(maxsize=1024)  # bounded, since a scale or a rate of dropout may follow a schedule

# A projection in backward: its index, whether its down learns, and the first column and the number of its parts of
# hidden's gradient.
Through = tuple[int, bool, tuple[int, int]]


class Layer:
    """All of a call that is not a tensor or the number of rows."""

    def __init__(
        self, width: int, terms: int, precision: str, *projections: tuple[tuple[int, ...], float, float]
    ) -> None:
        """Each projection has the shape of its up, its scale and its rate of dropout."""
        self.width, self.terms, self.precision = width, terms, precision
        shapes, self.scales, self.dropouts = zip(*projections, strict=True)
        self.outs, self.ranks = zip(*shapes, strict=True)
        self.starts = (0, *itertools.accumulate(map(padded, self.ranks)))
        self.factors = tuple(scale / (1 - rate) for scale, rate in zip(self.scales, self.dropouts, strict=True))
        self.rank = max(self.ranks)
        # The sums of all projections are in registers at once, so a tile is chosen by their joint width.
        self.joint_width = rank_block(self.rank) * len(projections)

    def spec(self, tile: Tile, width: int, terms: int) -> Spec:
        return Spec(
            IN=width, R=self.rank, BR=rank_block(self.rank), BM=tile.rows, BN=tile.cols, BK=tile.depth,
            PRECISION=self.precision, TERMS=terms,
        )  # fmt: skip

    def thin(self, tile: Tile, rounded: bool) -> Spec:
        """For a sum along the rank."""
        terms = min(self.terms, ROUNDED) if rounded else self.terms
        return self.spec(tile._replace(depth=min(block(self.rank), tile.depth)), 0, terms)

    def sides(self, places: Sequence[tuple[int, int, int, int]]) -> Sides:
        """From each projection's index and last three fields."""
        each = [(self.ranks[i], padded(self.ranks[i]), i, self.dropouts[i] > 0, *place) for i, *place in places]
        return Sides._make(tuple(one[field] for one in each) for field in range(len(Sides._fields)))


layer = _cached(Layer)


class Plan(NamedTuple):
    across: int  # programs for each tile or slot of rows
    numbers: tuple[tuple[float, ...], ...]  # the kernel's last run-time arguments, each with a value for a projection
    constants: dict[str, Any]
    ends: tuple[int, ...] = ()  # of each gradient's columns in the parts that the kernel leaves


@_cached
def down(layer: Layer, tile: Tile) -> Plan:
    sides = layer.sides([(index, first, 1, -1) for index, first in enumerate(layer.starts[:-1])])
    numbers = tuple(map(rng.half_threshold, layer.dropouts)), tuple(1 / (1 - rate) for rate in layer.dropouts)
    constants = {"S": layer.spec(tile, layer.width, layer.terms), "SIDES": sides, **tile.options}
    return Plan(cdiv(layer.rank, NARROW_RANK), numbers, constants)


@_cached
def up(layer: Layer, chosen: range, rounded: bool, transposed: bool | None, tile: Tile) -> Plan:
    """`transposed` is None without a product with x. Layers that differ in x's width alone then share their code."""
    each, bands = [], 0
    for i in chosen:
        out, rank, count = layer.outs[i], layer.ranks[i], cdiv(layer.outs[i], tile.cols)
        each.append((out, rank, padded(rank), layer.starts[i], bands, count))
        bands += count
    constants = {
        "S": layer.spec(tile, 0 if transposed is None else layer.width, 1), "THIN": layer.thin(tile, rounded),
        "UPS": Ups(*zip(*each, strict=True)), "BANDS": bands, "TRANSPOSED": bool(transposed), **tile.options,
    }  # fmt: skip
    return Plan(bands, (tuple(layer.scales[i] for i in chosen),), constants)


def _numbers(layer: Layer, through: tuple[Through, ...]) -> tuple[tuple[float, ...], ...]:
    indices = [one[0] for one in through]
    return tuple(rng.half_threshold(layer.dropouts[i]) for i in indices), tuple(layer.factors[i] for i in indices)


@_cached
def down_grad(layer: Layer, through: tuple[Through, ...], tile: Tile) -> Plan:
    places, ends = [], [0]
    for index, learns, place in through:
        places.append((index, *place, ends[-1] if learns else -1))
        ends += [ends[-1] + layer.ranks[index] * layer.width] * learns
    spec = layer.spec(tile, layer.width, layer.terms)
    constants = {"S": spec, "SIDES": layer.sides(places), "WIDTH": ends[-1], **tile.options}
    across = cdiv(layer.width, tile.cols) * cdiv(layer.rank, NARROW_RANK)
    return Plan(across, _numbers(layer, through), constants, tuple(ends[1:]))


@_cached
def input_grad(layer: Layer, through: tuple[Through, ...], tile: Tile) -> Plan:
    sides = layer.sides([(index, *place, -1) for index, _, place in through])
    constants = {"S": layer.spec(tile, layer.width, 1), "THIN": layer.thin(tile, True), "SIDES": sides, **tile.options}
    return Plan(cdiv(layer.width, tile.cols), _numbers(layer, through), constants)
