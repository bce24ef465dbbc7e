"""Triton kernels for a rank that fits one tile. Memory bounds them, so each wide tensor is passed over once."""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.backends.wgmma_triton import wait_for
from peft_kernels.ops.low_rank.triton_blocks import (
    Matrix,
    activate,
    activate_backward,
    add_bias,
    finish,
    load,
    product,
    store,
)  # fmt: skip


@triton.jit(do_not_specialize=["M", "half_threshold"])
def low_rank_forward(
    x: Matrix, down: Matrix, up: Matrix, p_down_bias: tl.tensor, p_up_bias: tl.tensor, residual: Matrix, out: Matrix,
    M: tl.tensor, scale: tl.tensor, hidden: Matrix, preact: Matrix,
    p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * S.BM
    b_z = add_bias(product(x, down, row, 0, M, S.R, S.IN, S.BR, S, True), p_down_bias, 0, S.R)  # [BM, BR]
    b_h = activate(b_z, row, 0, M, hidden, preact, p_seed, half_threshold, rescale, S)
    for col in range(0, S.OUT, S.BN):
        b_up = load(up, col, 0, S.OUT, S.RW, S.BN, S.BR)
        b_y = tl.dot(b_h, tl.trans(b_up), input_precision=S.PRECISION)  # [BM, BN]
        finish(b_y, row, col, M, p_up_bias, residual, out, scale, S)


@triton.jit
def _part(p_parts: tl.tensor, index: tl.tensor, rows: tl.tensor, COLS: tl.constexpr) -> Matrix:
    """One [rows, COLS] matrix of a dense stack."""
    return Matrix(p_parts + tl.cast(index, tl.int64) * rows * COLS, COLS)


@triton.jit(do_not_specialize=["M"])
def low_rank_up_grad(
    d_out: Matrix, up: Matrix, hidden: Matrix, M: tl.tensor,
    p_dh_parts: tl.tensor, p_up_parts: tl.tensor, p_up_bias_parts: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """One read of d_out. A program owns a band of columns and every n-th tile of rows.

    It leaves float32 parts: of hidden's gradient, [bands, M, RW], and of the weights', one a slot of rows.
    """
    band, slot = tl.program_id(0), tl.program_id(1)
    col = band * S.BN
    b_up = load(up, col, 0, S.OUT, S.RW, S.BN, S.BR)
    b_d_up = tl.full([S.BN, S.BR], 0, tl.float32)
    b_d_bias = tl.full([S.BN, 16], 0, tl.float32)
    for row in range(slot * S.BM, M, tl.num_programs(1) * S.BM):
        b_dy = load(d_out, row, col, M, S.OUT, S.BM, S.BN).to(b_up.dtype)
        if p_dh_parts is not None:
            store(_part(p_dh_parts, band, M, S.RW), row, 0, M, S.RW, tl.dot(b_dy, b_up, input_precision=S.PRECISION))
        if p_up_parts is not None:
            b_h = load(hidden, row, 0, M, S.RW, S.BM, S.BR)
            b_d_up = tl.dot(tl.trans(b_dy), b_h, b_d_up, input_precision=S.PRECISION)
        if p_up_bias_parts is not None:  # a product with ones: the tensor cores are idle, and need no shuffles
            b_ones = tl.full([S.BM, 16], 1, tl.float32).to(b_dy.dtype)
            b_d_bias = tl.dot(tl.trans(b_dy), b_ones, b_d_bias, input_precision=S.PRECISION)
        if d_out.ptr.dtype != up.ptr.dtype:
            b_d_up, b_d_bias = wait_for(b_d_up), wait_for(b_d_bias)
    if p_up_parts is not None:
        store(_part(p_up_parts, slot, S.OUT, S.R), col, 0, S.OUT, S.R, b_d_up)
    if p_up_bias_parts is not None:
        store(_part(p_up_bias_parts, slot, S.OUT, 1), col, 0, S.OUT, 1, b_d_bias)


@triton.jit(do_not_specialize=["M", "half_threshold"])
def low_rank_down_grad(
    p_dh_parts: tl.tensor, x: Matrix, down: Matrix, d_residual: Matrix,
    d_x: Matrix, p_down_parts: tl.tensor, p_down_bias_parts: tl.tensor,
    M: tl.tensor, scale: tl.tensor, hidden: Matrix, preact: Matrix,
    p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, S: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """One read of x and one write of its gradient, shared out as in `low_rank_up_grad`."""
    band, slot = tl.program_id(0), tl.program_id(1)
    col = band * S.BN
    b_down = load(down, 0, col, S.R, S.IN, S.BR, S.BN)
    b_d_down = tl.full([S.BN, S.BR], 0, tl.float32)
    b_d_bias = tl.full([S.BM, S.BR], 0, tl.float32)
    for row in range(slot * S.BM, M, tl.num_programs(1) * S.BM):
        b_dh = tl.full([S.BM, S.BR], 0, tl.float32)
        for part in tl.static_range(PARTS):
            b_dh += load(_part(p_dh_parts, part, M, S.RW), row, 0, M, S.RW, S.BM, S.BR)
        b_dz = activate_backward(b_dh * scale, row, 0, M, hidden, preact, p_seed, half_threshold, rescale, S)
        b_d_bias += b_dz
        b_dz = b_dz.to(b_down.dtype)
        if p_down_parts is not None:
            b_x = load(x, row, col, M, S.IN, S.BM, S.BN)
            b_d_down = tl.dot(tl.trans(b_x), b_dz, b_d_down, input_precision=S.PRECISION)
        if d_x is not None:
            b_dx = tl.dot(b_dz, b_down, input_precision=S.PRECISION)
            if d_residual is not None:
                b_dx += load(d_residual, row, col, M, S.IN, S.BM, S.BN).to(tl.float32)
            store(d_x, row, col, M, S.IN, b_dx)
    if p_down_parts is not None:
        store(_part(p_down_parts, slot, S.R, S.IN), 0, col, S.R, S.IN, tl.trans(b_d_down))
    if p_down_bias_parts is not None:
        if band == 0:
            o_r = tl.arange(0, S.BR)
            tl.store(p_down_bias_parts + slot * S.R + o_r, tl.sum(b_d_bias, 0), mask=o_r < S.R)


class Sum(NamedTuple):
    """A gradient, and its float32 parts, [slots, size]. The size is no constant, so every layer shares one kernel."""

    p_parts: tl.tensor
    p_total: tl.tensor
    size: tl.tensor


@triton.jit
def _sum_slots(one: Sum, slots: tl.tensor, factor: tl.tensor, BS: tl.constexpr, BN: tl.constexpr) -> None:
    if one is not None:
        if tl.program_id(0) * BN < one.size:
            o_col = tl.program_id(0) * BN + tl.arange(0, BN)
            b_total = tl.full([BS, BN], 0, tl.float32)
            for slot in range(0, slots, BS):
                o_slot = (slot + tl.arange(0, BS)).to(tl.int64)[:, None]
                m_block = (o_slot < slots) & (o_col < one.size)[None, :]
                b_total += tl.load(one.p_parts + o_slot * one.size + o_col[None, :], mask=m_block, other=0.0)
            b_sum = tl.sum(b_total, 0) * factor
            tl.store(one.p_total + o_col, b_sum.to(one.p_total.dtype.element_ty), mask=o_col < one.size)


@triton.jit(do_not_specialize=["down_slots", "up_slots"])
def low_rank_sum_parts(
    down: Sum, up: Sum, down_bias: Sum, up_bias: Sum, down_slots: tl.tensor, up_slots: tl.tensor, scale: tl.tensor,
    BS: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """All four weight gradients in one launch, summed in a fixed order."""
    which = tl.program_id(1)
    if which == 0:
        _sum_slots(down, down_slots, 1.0, BS, BN)
    elif which == 1:
        _sum_slots(up, up_slots, scale, BS, BN)
    elif which == 2:
        _sum_slots(down_bias, down_slots, 1.0, BS, BN)
    else:
        _sum_slots(up_bias, up_slots, scale, BS, BN)
