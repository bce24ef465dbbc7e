"""Launching the Triton HyperGrid kernels."""

import math

import torch
from torch import Tensor

from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import Tile
from peft_kernels.backends.triton_runtime import block, cdiv, launch, precision
from peft_kernels.ops.hypergrid_linear import triton_kernels as kernels
from peft_kernels.ops.hypergrid_linear.call import Call, Grads
from peft_kernels.ops.low_rank.triton_launch import matrix, optional


def _spec(call: Call, tokens: int, rows: int, cols: int) -> kernels.Spec:
    (high, wide), (out, width) = call.block, call.weight.shape
    return kernels.Spec(
        OUT=out, IN=width, ROWS=out // high, COLS=width // wide, BT=tokens, BO=rows, BI=cols,
        UO=math.gcd(high, rows), UI=math.gcd(wide, cols), PRECISION=precision(call.x.dtype),
    )  # fmt: skip


def _product(call: Call, a: Tensor, c: Tensor, forward: bool) -> None:
    tokens, sequences = a.shape[0], call.gate.shape[0]
    bias = None if call.bias is None else call.bias.contiguous()
    arguments = matrix(a), matrix(call.weight), call.gate.contiguous(), bias, matrix(c), call.offsets, tokens, sequences

    def run(tile: Tile) -> None:
        even = sequences * cdiv(tokens // sequences, tile.rows)
        tiles = even if call.offsets is None else tokens // tile.rows + sequences
        spec = _spec(call, tile.rows, *((tile.cols, tile.depth) if forward else (tile.depth, tile.cols)))
        start(kernels.hypergrid_product, tiles * cdiv(c.shape[1], tile.cols))(*arguments, spec, forward, **tile.options)

    launch("hypergrid_forward" if forward else "hypergrid_input_grad", tokens // sequences, a, run)


def forward(call: Call, y: Tensor) -> None:
    _product(call, call.x, y, forward=True)


def _most_met(length: int, step: int) -> int:
    """How many pieces of size `step` a piece of size `length` can touch, where both kinds tile one axis."""
    return cdiv(length + step - math.gcd(length, step), step)


def backward(call: Call, d_y: Tensor, grads: Grads) -> None:
    if grads.x is not None:
        _product(call, d_y, grads.x, forward=False)
    if grads.weight is None and grads.gate is None:
        return
    (tokens, width), out, (sequences, *grid) = call.x.shape, call.weight.shape[0], call.gate.shape
    inputs = matrix(d_y), matrix(call.x), matrix(call.weight), call.gate.contiguous(), optional(grads.weight)

    def run(tile: Tile) -> None:
        axes = list(zip(call.block, (tile.rows, tile.cols), strict=True))
        counts = tuple(_most_met(size, edge) for size, edge in axes)
        spans = tuple(block(_most_met(edge, size)) for size, edge in axes)
        parts = grads.gate
        if grads.gate is not None and counts != (1, 1):
            parts = grads.gate.new_zeros(sequences, math.prod(counts), *grid)
        start(kernels.hypergrid_weight_grad, cdiv(out, tile.rows) * cdiv(width, tile.cols))(
            *inputs, parts, call.offsets, tokens, sequences, _spec(call, tile.depth, tile.rows, tile.cols),
            counts, spans, **tile.options,
        )  # fmt: skip
        if parts is not None and parts is not grads.gate:
            torch.sum(parts, 1, out=grads.gate)

    launch("hypergrid_weight_grad", tokens // sequences, call.x, run)
