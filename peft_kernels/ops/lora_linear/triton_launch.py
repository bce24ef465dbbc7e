"""Launching the Triton LoRA kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import Tile
from peft_kernels.backends.triton_runtime import block, cdiv, launch, precision
from peft_kernels.ops.lora_linear import triton_kernels as kernels
from peft_kernels.ops.lora_linear.call import Call, Grads, Projection, hidden_width
from peft_kernels.ops.low_rank import triton_narrow as narrow
from peft_kernels.ops.low_rank.triton_blocks import Spec
from peft_kernels.ops.low_rank.triton_launch import NARROW_RANK, bands_and_slots, matrix, optional, parts_of, sum_parts


def _rank(p: Projection) -> int:
    return p.down.shape[0]


def _spec(p: Projection, tile: Tile, reads_x: bool) -> Spec:
    """A width that the kernel does not use is left out, so that layers which differ in that alone share their code."""
    return Spec(
        IN=p.down.shape[1] if reads_x else 0, OUT=p.up.shape[0], R=_rank(p), RW=hidden_width(p),
        BR=min(block(_rank(p)), NARROW_RANK), BM=tile.rows, BN=tile.cols, BK=tile.depth,
        ACTIVATION="none", DROPOUT=False, PRECISION=precision(p.down.dtype),
    )  # fmt: skip


def _padded_up(p: Projection) -> Tensor:
    """Rows of 30 elements would be loaded one element at a time."""
    padding = hidden_width(p) - _rank(p)
    return F.pad(p.up, (0, padding)) if padding else p.up


def _product(left: Tensor, weight: Tensor) -> tuple[kernels.Product, bool]:
    """And whether the weight is stored as [in, out], as GPT-2's are: it is read where it lies either way."""
    transposed = weight.stride(0) == 1 and weight.stride(1) != 1
    return kernels.Product(matrix(left), matrix(weight.T if transposed else weight)), transposed


class _Sides:
    """Some of a call's projections, for a kernel that serves them all. `narrow` is by projection's index."""

    def __init__(self, call: Call, narrow: dict[int, Tensor], scaled: bool) -> None:
        self.projections = [call.projections[i] for i in narrow]
        self.largest = max(self.projections, key=_rank)
        sides = tuple(
            kernels.Side(
                matrix(p.down), matrix(tensor), (p.scale if scaled else 1.0) / (1 - p.dropout),
                stream, rng.half_threshold(p.dropout),
                *map(tl.constexpr, (_rank(p), hidden_width(p), p.dropout > 0)),
            )
            for p, (stream, tensor) in zip(self.projections, narrow.items(), strict=True)
        )  # fmt: skip
        self.arguments = (sides, call.seed, call.x.shape[0])

    def launch(self, kernel: str, run: Any) -> Any:
        # The sums of all projections are in registers at once, so a tile is chosen by their joint width.
        width = min(block(_rank(self.largest)), NARROW_RANK) * len(self.projections)
        return launch(kernel, width, self.largest.down, run)

    def options(self, tile: Tile) -> dict[str, Any]:
        return {"S": _spec(self.largest, tile, True)._replace(OUT=0), **tile.options}

    @property
    def rank_tiles(self) -> int:
        return cdiv(_rank(self.largest), NARROW_RANK)


def _up(call: Call, p: Projection, hidden: Tensor, out: Tensor) -> None:
    rows, cols = out.shape
    own, transposed = _product(call.x, p.weight) if call.route == "single" and p.weight is not None else (None, False)
    bias = None if p.bias is None else p.bias.contiguous()
    arguments = (matrix(hidden), matrix(_padded_up(p)), bias, optional(p.base), own, matrix(out), rows, p.scale)

    def run(tile: Tile) -> None:
        thin = _spec(p, tile._replace(depth=min(block(_rank(p)), tile.depth)), False)
        start(kernels.lora_up, cdiv(rows, tile.rows) * cdiv(cols, tile.cols))(
            *arguments, S=_spec(p, tile, own is not None), THIN=thin, TRANSPOSED=transposed, **tile.options
        )

    launch("lora_up" if own is None else "lora_single", _rank(p), p.down, run)


def forward(call: Call, outs: Sequence[Tensor], hidden: Tensor) -> None:
    x, columns = matrix(call.x), call.split(hidden)
    on = _Sides(call, dict(enumerate(columns)), scaled=False)

    def down(tile: Tile) -> None:
        start(kernels.lora_down, cdiv(call.x.shape[0], tile.rows) * on.rank_tiles)(x, *on.arguments, **on.options(tile))

    on.launch("lora_down", down)
    for p, own, out in zip(call.projections, columns, outs, strict=True):
        _up(call._replace(x=x.ptr), p, own, out)


def _up_side(p: Projection, hidden: Tensor, d_out: Tensor, d_up: Tensor | None, through: bool) -> tuple[Any, Any]:
    """The gradient of the rank-r activations, short of its scale, and the parts of `d_up` if it is not done."""
    up, rows = _padded_up(p), d_out.shape[0]
    if _rank(p) > NARROW_RANK:  # bound by arithmetic, and so left to the vendor's library
        d_y = d_out.to(up.dtype)
        if d_up is not None:
            d_up.addmm_(d_y.T, hidden[:, : _rank(p)], beta=0, alpha=p.scale)
        return torch.mm(d_y, up, out=up.new_empty(hidden.shape)) if through else None, None

    def run(tile: Tile) -> tuple[Tensor | None, Tensor | None]:
        bands, slots = bands_and_slots(tile, d_out)
        parts = up.new_empty(bands, *hidden.shape, dtype=torch.float32) if through else None, parts_of(d_up, slots)
        start(narrow.low_rank_up_grad, bands, slots)(
            matrix(d_out), matrix(up), matrix(hidden), rows, *parts, None, S=_spec(p, tile, False), **tile.options
        )
        return parts

    d_hidden, up_parts = launch("low_rank_up_grad", _rank(p), up, run)
    return None if d_hidden is None else d_hidden.sum(0).to(up.dtype), up_parts


def _down_parts(call: Call, d_hidden: dict[int, Tensor], grads: Sequence[Grads]) -> dict[int, Any]:
    on = _Sides(call, d_hidden, scaled=True)

    def run(tile: Tile) -> dict[int, Any]:
        bands, slots = bands_and_slots(tile, call.x, on.rank_tiles)
        parts = {i: parts_of(grads[i].down, slots) for i in d_hidden}
        start(kernels.lora_down_grad, bands * on.rank_tiles, slots)(
            matrix(call.x), *on.arguments, tuple(parts.values()), **on.options(tile)
        )
        return parts

    return on.launch("lora_down_grad", run)


def _input_grad(call: Call, d_hidden: dict[int, Tensor], grads: Sequence[Grads], d_x: Tensor) -> None:
    on = _Sides(call, d_hidden, scaled=True)
    own = [
        (*_product(g.d_out, p.weight), p.weight.shape[0])
        for p, g in zip(call.projections, grads, strict=True)
        if call.route == "single" and g.d_out is not None and p.weight is not None
    ]
    products, transposed, outs = (tuple(item[i] for item in own) for i in range(3))

    def run(tile: Tile) -> None:
        start(kernels.lora_input_grad, cdiv(d_x.shape[0], tile.rows) * cdiv(d_x.shape[1], tile.cols))(
            matrix(d_x), *on.arguments, products, OUTS=outs, TRANSPOSED=transposed, **on.options(tile)
        )

    on.launch("lora_single_grad" if own else "lora_input_grad", run)


def backward(call: Call, hidden: Tensor, grads: Sequence[Grads], d_x: Tensor | None) -> None:
    d_hidden, up_parts = {}, {}
    for i, (p, own, g) in enumerate(zip(call.projections, call.split(hidden), grads, strict=True)):
        if g.d_out is None:
            continue
        if g.bias is not None:
            torch.sum(g.d_out, 0, dtype=g.bias.dtype, out=g.bias)
        through = d_x is not None or g.down is not None
        if through or g.up is not None:
            d_hidden[i], up_parts[i] = _up_side(p, own, g.d_out, g.up, through)
    learning = {i: tensor for i, tensor in d_hidden.items() if grads[i].down is not None}
    down_parts = _down_parts(call, learning, grads) if learning else {}
    if d_x is not None:
        _input_grad(call, d_hidden, grads, d_x)
    for i, parts in up_parts.items():
        p, g = call.projections[i], grads[i]
        sum_parts((down_parts.get(i), parts, None, None), (g.down, g.up, None, None), p.scale, _rank(p), p.down)
