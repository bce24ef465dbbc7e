"""The gathered update's Triton kernels, and launching them. A program serves one sequence, and so one adapter."""

import triton
import triton.language as tl
from torch import Tensor

from peft_kernels.backends import rng_triton
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import Tile
from peft_kernels.backends.triton_runtime import block, cdiv, launch, precision
from peft_kernels.backends.wgmma_triton import wait_for
from peft_kernels.ops.activate.triton_launch import activated
from peft_kernels.ops.gathered_low_rank.call import Call, Pass
from peft_kernels.ops.triton_rows import dense, load, load_raw, store

_SIZES = ["adapters", "sequences", "length"]


@triton.jit
def _entry(p_table: tl.tensor, adapter: tl.tensor, adapters: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    known = (adapter >= 0) & (adapter < adapters)
    return tl.where(known, tl.load(p_table + 5 * tl.where(known, adapter, 0) + FIELD), 0)


@triton.jit
def _masked(
    b_value: tl.tensor, o_row: tl.tensor, o_col: tl.tensor, p_seed: tl.tensor, half_threshold: tl.tensor,
    STREAM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if p_seed is not None:
        stream = rng_triton.open_stream(p_seed, STREAM, half_threshold, True)
        b_value = tl.where(rng_triton.keep_mask(stream, o_row, o_col), b_value, 0.0).to(b_value.dtype)
    return b_value


@triton.jit
def _tokens(length: tl.tensor, BT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's sequence, its tokens, and where the sequence ends."""
    tiles = tl.cdiv(length, BT)
    sequence = (tl.program_id(0) // tiles).to(tl.int64)
    return (
        sequence,
        (sequence * length + tl.program_id(0) % tiles * BT + tl.arange(0, BT))[:, None],
        (sequence + 1) * length,
    )


@triton.jit(do_not_specialize=_SIZES)
def gathered_shrink(
    p_ids: tl.tensor, p_table: tl.tensor, p_seed: tl.tensor, adapters: tl.tensor, sequences: tl.tensor,
    length: tl.tensor, p_source: tl.tensor, p_weight: tl.tensor, p_bias: tl.tensor, p_preact: tl.tensor,
    p_hidden: tl.tensor,
    BACKWARD: tl.constexpr, WIDTH: tl.constexpr, RW: tl.constexpr, BT: tl.constexpr, BR: tl.constexpr, BW: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    sequence, o_row, end = _tokens(length, BT)
    adapter = tl.load(p_ids + sequence)
    start, rank = _entry(p_table, adapter, adapters, 0).to(tl.int64), _entry(p_table, adapter, adapters, 1)
    o_rank = tl.program_id(1) * BR + tl.arange(0, BR)
    b_z = tl.zeros([BT, BR], tl.float32)
    for first in range(0, tl.where(tl.program_id(1) * BR < rank, WIDTH, 0), BW):
        o_col = (first + tl.arange(0, BW))[None, :]
        b_source = load_raw(p_source, o_row, o_col, end, WIDTH)
        if not BACKWARD:
            b_source = _masked(b_source, o_row, o_col, p_seed, _entry(p_table, adapter, adapters, 3), 0)
        b_weight = load_raw(p_weight, start + o_rank[:, None], o_col, start + rank, WIDTH)
        b_z = wait_for(tl.dot(b_source, tl.trans(b_weight), b_z, input_precision=PRECISION))
    o_rank = o_rank[None, :]
    if BACKWARD:
        b_in = tl.where(o_rank < rank, load(p_preact, o_row, o_rank, end, RW), 0.0)
    else:
        b_in = b_z
        if p_bias is not None:
            b_in += tl.load(p_bias + adapter * RW + o_rank, mask=o_rank < rank, other=0.0)
        store(p_preact, o_row, o_rank, end, RW, b_in)
    activation = _entry(p_table, adapter, adapters, 2)
    b_value, b_slope = activated(b_in, "none")
    if activation == 1:
        b_value, b_slope = activated(b_in, "relu")
    elif activation == 2:
        b_value, b_slope = activated(b_in, "gelu")
    elif activation == 3:
        b_value, b_slope = activated(b_in, "silu")
    b_h = _masked(
        b_z * b_slope if BACKWARD else b_value, o_row, o_rank, p_seed, _entry(p_table, adapter, adapters, 4), 1
    )
    store(p_hidden, o_row, o_rank, end, RW, tl.where(o_rank < rank, b_h, 0.0))


@triton.jit(do_not_specialize=_SIZES)
def gathered_expand(
    p_ids: tl.tensor, p_table: tl.tensor, p_seed: tl.tensor, adapters: tl.tensor, sequences: tl.tensor,
    length: tl.tensor,
    p_hidden: tl.tensor, p_weight: tl.tensor, p_bias: tl.tensor, p_residual: tl.tensor, p_to: tl.tensor,
    BACKWARD: tl.constexpr, WIDTH: tl.constexpr, RW: tl.constexpr, BT: tl.constexpr, BR: tl.constexpr, BW: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    sequence, o_row, end = _tokens(length, BT)
    adapter = tl.load(p_ids + sequence)
    start, rank = _entry(p_table, adapter, adapters, 0).to(tl.int64), _entry(p_table, adapter, adapters, 1)
    o_col = (tl.program_id(1) * BW + tl.arange(0, BW))[None, :]
    b_y = tl.zeros([BT, BW], tl.float32)
    for first in range(0, rank, BR):
        o_rank = first + tl.arange(0, BR)
        b_weight = load_raw(p_weight, start + o_rank[:, None], o_col, start + rank, WIDTH)
        b_h = load(p_hidden, o_row, o_rank[None, :], end, RW).to(b_weight.dtype)
        b_y = wait_for(tl.dot(b_h, b_weight, b_y, input_precision=PRECISION))
    if BACKWARD:
        b_y = _masked(b_y, o_row, o_col, p_seed, _entry(p_table, adapter, adapters, 3), 0)
    if p_bias is not None:
        b_y += tl.load(
            p_bias + adapter.to(tl.int64) * WIDTH + o_col, mask=o_col < tl.where(rank > 0, WIDTH, 0), other=0.0
        )
    if p_residual is not None:
        b_y += load(p_residual, o_row, o_col, end, WIDTH)
    store(p_to, o_row, o_col, end, WIDTH, b_y)


@triton.jit(do_not_specialize=_SIZES)
def gathered_weight_grad(
    p_ids: tl.tensor, p_table: tl.tensor, p_seed: tl.tensor, adapters: tl.tensor, sequences: tl.tensor,
    length: tl.tensor, p_thin: tl.tensor, p_wide: tl.tensor, p_grad: tl.tensor,
    WIDTH: tl.constexpr, RW: tl.constexpr, BT: tl.constexpr, BR: tl.constexpr, BW: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one tile of one adapter over that adapter's sequences, in their order."""
    adapter = tl.program_id(0)
    start, rank = _entry(p_table, adapter, adapters, 0).to(tl.int64), _entry(p_table, adapter, adapters, 1)
    o_rank, o_col = tl.program_id(1) * BR + tl.arange(0, BR), (tl.program_id(2) * BW + tl.arange(0, BW))[None, :]
    b_sum = tl.zeros([BR, BW], tl.float32)
    for sequence in range(tl.where(tl.program_id(1) * BR < rank, sequences, 0)):
        begin = tl.cast(sequence, tl.int64) * length
        for first in range(0, tl.where(tl.load(p_ids + sequence) == adapter, length, 0), BT):
            o_row = (begin + first + tl.arange(0, BT))[:, None]
            b_wide = load_raw(p_wide, o_row, o_col, begin + length, WIDTH)
            b_wide = _masked(b_wide, o_row, o_col, p_seed, _entry(p_table, adapter, adapters, 3), 0)
            b_thin = load(p_thin, o_row, o_rank[None, :], begin + length, RW).to(b_wide.dtype)
            b_sum = wait_for(tl.dot(tl.trans(b_thin), b_wide, b_sum, input_precision=PRECISION))
    store(p_grad, start + o_rank[:, None], o_col, start + rank, WIDTH, b_sum)


def _launch(name: str, call: Call, width: int, seed: Tensor | None, *rest: object) -> None:
    adapters, sequences, ranks = len(call.table), len(call.ids), call.hidden_width
    length = len(call.x) // sequences

    def run(tile: Tile) -> None:
        tokens, deep = 16 if length <= 16 else tile.rows, min(tile.depth, block(ranks))
        tiles = sequences * cdiv(length, tokens)
        kernel, grid = {
            "gathered_shrink": (gathered_shrink, (tiles, cdiv(ranks, deep))),
            "gathered_expand": (gathered_expand, (tiles, cdiv(width, tile.cols))),
            "gathered_weight_grad": (gathered_weight_grad, (adapters, cdiv(ranks, deep), cdiv(width, tile.cols))),
        }[name]
        start(kernel, *grid)(
            call.ids, call.table, seed, adapters, sequences, length, *rest, width, ranks, tokens, deep, tile.cols,
            precision(call.x.dtype), **tile.options,
        )  # fmt: skip

    launch(name, ranks, call.x, run)


def through(call: Call, p: Pass) -> None:
    down_bias, up_bias, residual = (None,) * 3 if p.backward else map(dense, call[3:6])
    tensors = dense(p.source), p.first, down_bias, p.preact, p.hidden
    _launch("gathered_shrink", call, p.first.shape[1], call.seed, *tensors, p.backward)
    if p.to is not None:
        _launch(
            "gathered_expand",
            call,
            p.second.shape[1],
            call.seed,
            p.hidden,
            p.second,
            up_bias,
            residual,
            p.to,
            p.backward,
        )


def weight_grad(call: Call, thin: Tensor, wide: Tensor, grad: Tensor, drops: bool) -> None:
    _launch("gathered_weight_grad", call, grad.shape[1], call.seed if drops else None, thin, dense(wide), grad)
