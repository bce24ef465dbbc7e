"""Launching the Triton LoRA kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import Tile
from peft_kernels.backends.triton_runtime import cdiv, launch, precision
from peft_kernels.ops.lora_linear import triton_kernels as kernels
from peft_kernels.ops.lora_linear import triton_plans as plans
from peft_kernels.ops.lora_linear.call import Call, Grads
from peft_kernels.ops.lora_linear.triton_plans import Layer, Through
from peft_kernels.ops.low_rank.triton_blocks import Matrix
from peft_kernels.ops.low_rank.triton_launch import dense, matrix, optional, padded_up
from peft_kernels.ops.low_rank.triton_parts import Sums
from peft_kernels.ops.low_rank.triton_parts_launch import NARROW_RANK, Parts, slots_for, sum_parts, sums, up_grads
from peft_kernels.ops.low_rank.triton_terms import EXACT

# The gradient of the rank-r activations short of its scale, the projections in it, and what is left to sum for the ups.
_UpGrads = tuple[Matrix | None, tuple[Through, ...], Sums | None]


def _layer(call: Call, hidden: Tensor) -> Layer:
    x = call.x
    terms = EXACT if hidden.itemsize > x.itemsize else 1
    projections = [(p.up.shape, p.scale, p.dropout) for p in call.projections]
    return plans.layer(x.shape[1], terms, precision(x.dtype), *projections)


def _product(left: Tensor, weight: Tensor) -> tuple[kernels.Product, bool]:
    """And whether the weight is stored as [in, out], as GPT-2's are: it is read where it lies either way."""
    transposed = weight.stride(0) == 1 and weight.stride(1) != 1
    return kernels.Product(matrix(left), matrix(weight.T if transposed else weight)), transposed


def _up(
    call: Call, layer: Layer, chosen: range, hidden: Matrix, outs: Sequence[Tensor],
    own: kernels.Product | None = None, transposed: bool | None = None,
) -> None:  # fmt: skip
    rows, rounded, tensors = call.x.shape[0], True, []
    for i in chosen:
        p, rounded = call.projections[i], rounded and outs[i].itemsize == 2
        tensors.append((padded_up(p.up), None if p.bias is None else dense(p.bias), optional(p.base), matrix(outs[i])))
    ups, biases, bases, results = zip(*tensors, strict=True)

    def run(tile: Tile) -> None:
        across, numbers, constants, _ = plans.up(layer, chosen, rounded, transposed, tile)
        start(kernels.lora_up, cdiv(rows, tile.rows) * across)(
            hidden, ups, biases, bases, own, results, rows, *numbers, **constants
        )

    launch("lora_up" if own is None else "lora_single", layer.rank, call.x, run)


def forward(call: Call, outs: Sequence[Tensor], hidden: Tensor) -> None:
    layer, x, narrow, rows = _layer(call, hidden), matrix(call.x), matrix(hidden), call.x.shape[0]
    downs = tuple([dense(p.down) for p in call.projections])

    def run(tile: Tile) -> None:
        across, numbers, constants, _ = plans.down(layer, tile)
        start(kernels.lora_down, cdiv(rows, tile.rows) * across)(
            x, downs, narrow, rows, call.seed, *numbers, **constants
        )

    launch("lora_down", layer.joint_width * layer.terms, call.x, run)
    if call.route != "single":
        _up(call, layer, range(len(downs)), narrow, outs)
        return
    for i, p in enumerate(call.projections):
        _up(call, layer, range(i, i + 1), narrow, outs, *(() if p.weight is None else _product(x.ptr, p.weight)))


def _up_grads(call: Call, layer: Layer, hidden: Tensor, grads: Sequence[Grads], to_x: bool) -> _UpGrads:
    taken, totals, factors = [], [], []
    for i, (d_out, d_bias, d_down, d_up) in enumerate(grads):
        onward = to_x or d_down is not None
        if d_out is None or not (onward or d_up is not None or d_bias is not None):
            continue
        wanted = layer.outs[i], layer.ranks[i], layer.starts[i], onward, d_up is not None, d_bias is not None
        taken.append((i, matrix(d_out), padded_up(call.projections[i].up) if onward else None, wanted))
        if d_up is not None:
            totals.append(d_up)
            factors.append(layer.scales[i])
        if d_bias is not None:
            totals.append(d_bias)
            factors.append(1.0)
    if not taken:
        return None, (), None
    indices, d_outs, ups, wants = zip(*taken, strict=True)
    d_hidden, places, parts = up_grads(d_outs, ups, matrix(hidden), wants, layer.terms, layer.precision, call.x)
    through = [(i, grads[i].down is not None, at) for i, at in zip(indices, places, strict=True) if at[0] >= 0]
    return d_hidden, tuple(through), sums(parts, totals, factors)


def _up_grads_by_blas(call: Call, layer: Layer, hidden: Tensor, grads: Sequence[Grads], to_x: bool) -> _UpGrads:
    """Arithmetic bounds a high rank, so the vendor's library is quicker."""
    d_hidden, through = hidden.new_empty(hidden.shape), []
    for i, (g, own, d_own) in enumerate(zip(grads, call.split(hidden), call.split(d_hidden), strict=True)):
        if g.d_out is None:
            continue
        d_y = g.d_out.to(hidden.dtype)
        if g.bias is not None:
            torch.sum(g.d_out, 0, dtype=g.bias.dtype, out=g.bias)
        if g.up is not None:
            g.up.addmm_(d_y.T, own[:, : layer.ranks[i]], beta=0, alpha=layer.scales[i])
        if to_x or g.down is not None:
            torch.mm(d_y, padded_up(call.projections[i].up), out=d_own)
            through.append((i, g.down is not None, (layer.starts[i], 1)))
    return matrix(d_hidden), tuple(through), None


def _down_grads(
    call: Call, layer: Layer, d_hidden: Matrix | None, through: tuple[Through, ...], d_x: Tensor | None,
    addend: Tensor | None,
) -> Parts:  # fmt: skip
    x, rows = call.x, call.x.shape[0]
    downs = None if d_x is None else tuple([dense(call.projections[one[0]].down) for one in through])
    tensors = optional(d_x), optional(addend), matrix(x), downs, d_hidden

    def run(tile: Tile) -> Parts:
        across, numbers, constants, ends = plans.down_grad(layer, through, tile)
        slots = slots_for(rows, layer.rank, tile, across, x)
        parts = x.new_empty((slots, ends[-1]), dtype=torch.float32)
        start(kernels.lora_down_grad, across, slots)(*tensors, parts, rows, call.seed, *numbers, **constants)
        return Parts(parts, ends)

    return launch("lora_down_grad", layer.joint_width, x, run)


def _input_grad(
    call: Call, layer: Layer, d_hidden: Matrix | None, through: tuple[Through, ...], grads: Sequence[Grads],
    d_x: Tensor, addend: Tensor | None,
) -> None:  # fmt: skip
    own = [
        (*_product(g.d_out, p.weight), p.weight.shape[0])
        for p, g in zip(call.projections, grads, strict=True)
        if call.route == "single" and g.d_out is not None and p.weight is not None
    ]
    products, transposed, outs = zip(*own, strict=True) if own else ((), (), ())
    downs, rows = tuple([dense(call.projections[one[0]].down) for one in through]), d_x.shape[0]
    tensors = matrix(d_x), optional(addend), products, downs, d_hidden

    def run(tile: Tile) -> None:
        across, numbers, constants, _ = plans.input_grad(layer, through, tile)
        start(kernels.lora_input_grad, cdiv(rows, tile.rows) * across)(
            *tensors, rows, call.seed, *numbers, OUTS=outs, TRANSPOSED=transposed, **constants
        )

    launch("lora_single_grad" if own else "lora_input_grad", layer.joint_width, d_x, run)


def backward(
    call: Call, hidden: Tensor, grads: Sequence[Grads], d_x: Tensor | None, addend: Tensor | None = None
) -> None:
    """`d_x` becomes the updates' gradient plus `addend`, which is [rows, in] and may be `d_x` itself."""
    layer = _layer(call, hidden)
    narrow = layer.rank <= NARROW_RANK
    up_side = _up_grads if narrow or layer.terms > 1 else _up_grads_by_blas
    d_hidden, through, ups = up_side(call, layer, hidden, grads, d_x is not None)
    learning, downs = [i for i, learns, _ in through if learns], None
    together = d_x is not None and bool(learning) and narrow and call.route != "single"
    if learning:
        parts = _down_grads(call, layer, d_hidden, through, *((d_x, addend) if together else (None, None)))
        totals: list[Any] = [grads[i].down for i in learning]
        downs = sums(parts, totals, [layer.factors[i] for i in learning])
    if d_x is not None and not together:
        _input_grad(call, layer, d_hidden, through, grads, d_x, addend)
    sum_parts(downs, ups, layer.rank, call.x)
