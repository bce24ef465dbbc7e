"""Triton kernels for a rank that fits one tile. Memory bounds them, so each wide tensor is passed over once.

Float32 weights under a half-precision x are rounded to its dtype in registers.
"""

import triton
import triton.language as tl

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
from peft_kernels.ops.low_rank.triton_parts import load_sum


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
        b_up = load(up, col, 0, S.OUT, S.RW, S.BN, S.BR).to(b_h.dtype)
        b_y = tl.dot(b_h, tl.trans(b_up), input_precision=S.PRECISION)  # [BM, BN]
        finish(b_y, row, col, M, p_up_bias, residual, out, scale, S)


@triton.jit(do_not_specialize=["M", "half_threshold"])
def low_rank_down_grad(
    d_x: Matrix, d_residual: Matrix, x: Matrix, down: Matrix, d_hidden: Matrix, p_parts: tl.tensor,
    M: tl.tensor, scale: tl.tensor, hidden: Matrix, preact: Matrix,
    p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor,
    S: tl.constexpr, PARTS: tl.constexpr, BIAS: tl.constexpr,
) -> None:  # fmt: skip
    """One read of x and one write of its gradient. A program owns a band of columns and every n-th tile of rows.

    It leaves a float32 part of down's gradient if x is given, and after it one of the bias's with BIAS.
    """
    DTYPE: tl.constexpr = hidden.ptr.dtype.element_ty
    DOWN_SIZE: tl.constexpr = 0 if x is None else S.R * S.IN
    band, slot = tl.program_id(0), tl.program_id(1)
    col = band * S.BN
    if d_x is not None:
        b_down = load(down, 0, col, S.R, S.IN, S.BR, S.BN).to(DTYPE)
    b_d_down = tl.full([S.BN, S.BR], 0, tl.float32)
    b_d_bias = tl.full([S.BM, S.BR], 0, tl.float32)
    for row in range(slot * S.BM, M, tl.num_programs(1) * S.BM):
        b_dh = load_sum(d_hidden, row, 0, M, S.RW, PARTS, S.BM, S.BR)
        b_dz = activate_backward(b_dh * scale, row, 0, M, hidden, preact, p_seed, half_threshold, rescale, S)
        b_d_bias += b_dz
        b_dz = b_dz.to(DTYPE)
        if x is not None:
            b_x = load(x, row, col, M, S.IN, S.BM, S.BN)
            b_d_down = tl.dot(tl.trans(b_x), b_dz, b_d_down, input_precision=S.PRECISION)
        if d_x is not None:
            b_dx = tl.dot(b_dz, b_down, input_precision=S.PRECISION)
            if d_residual is not None:
                b_dx += load(d_residual, row, col, M, S.IN, S.BM, S.BN).to(tl.float32)
            store(d_x, row, col, M, S.IN, b_dx)
    if p_parts is not None:
        p_parts += slot.to(tl.int64) * (DOWN_SIZE + (S.R if BIAS else 0))
    if x is not None:
        store(Matrix(p_parts, S.IN), 0, col, S.R, S.IN, tl.trans(b_d_down))
    if BIAS:
        if band == 0:
            o_r = tl.arange(0, S.BR)
            tl.store(p_parts + DOWN_SIZE + o_r, tl.sum(b_d_bias, 0), mask=o_r < S.R)
