"""What the Triton low-rank kernels share: blocks of a matrix, their product, and the bottleneck's middle.

Names: `b_` a block of values, `p_` pointers, `o_` offsets, `m_` a mask. Upper case is known when compiling.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.backends.rng_triton import keep_mask, open_stream
from peft_kernels.backends.wgmma_triton import wait_for
from peft_kernels.ops.low_rank.triton_terms import dot, terms, transposed


class Spec(NamedTuple):
    """The compile-time description of a call. The number of rows is not in it, so it causes no compilation."""

    R: int
    BR: int  # R, rounded up to a tile's edge
    BM: int  # rows of a tile
    BN: int  # its columns
    PRECISION: str
    # What a kernel does not use is left out, so that layers which differ in that alone share their code.
    BK: int = 0  # the step along a summed axis
    IN: int = 0
    OUT: int = 0
    RW: int = 0  # the width of the rank-r tensors: R, padded with zeros to a multiple of 8
    ACTIVATION: str = "none"
    DROPOUT: bool = False
    TERMS: int = 1  # into which a float32 operand is split: see `triton_terms.py`


class Matrix(NamedTuple):
    """A matrix with dense rows."""

    ptr: tl.tensor
    stride: tl.tensor


@triton.jit
def columns(m: Matrix, first: tl.tensor) -> Matrix:
    """The matrix from column `first` on."""
    return Matrix(m.ptr + first, m.stride)


@triton.jit
def block_at(
    m: Matrix, row: tl.tensor, col: tl.tensor, rows: tl.tensor, COLS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # Triton only notices multiples of 16. Showing it multiples of 8 keeps 16-byte loads at ranks such as 8.
    UNIT: tl.constexpr = 8 if COLS % 8 == 0 else 1
    stride = tl.cast(m.stride, tl.int32) // UNIT * UNIT
    o_row, o_col = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    m_block = row + o_row < rows
    if tl.constexpr(COLS) % BN != 0:
        m_block = m_block & (col + o_col < COLS)
    return m.ptr + (tl.cast(row, tl.int64) * stride + col) + (o_row * stride + o_col), m_block


@triton.jit
def load(
    m: Matrix, row: tl.tensor, col: tl.tensor, rows: tl.tensor, COLS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> tl.tensor:
    """The [BM, BN] block at (row, col) of a [rows, COLS] matrix, zero past its edges. BN divides `col`."""
    p_block, m_block = block_at(m, row, col, rows, COLS, BM, BN)
    return tl.load(p_block, mask=m_block, other=0.0)


@triton.jit
def store(m: Matrix, row: tl.tensor, col: tl.tensor, rows: tl.tensor, COLS: tl.constexpr, b_value: tl.tensor) -> None:
    p_block, m_block = block_at(m, row, col, rows, COLS, b_value.shape[0], b_value.shape[1])
    tl.store(p_block, b_value.to(m.ptr.dtype.element_ty), mask=m_block)


@triton.jit
def add_bias(b_value: tl.tensor, p_bias: tl.tensor, col: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    if p_bias is not None:
        o_col = col + tl.arange(0, b_value.shape[1])
        b_value += tl.load(p_bias + o_col, mask=o_col < COLS, other=0.0).to(tl.float32)[None, :]
    return b_value


@triton.jit
def accumulate(
    b_acc: tl.tensor, a: Matrix, w: Matrix, row: tl.tensor, col: tl.tensor, M: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, S: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the block at (row, col) of a [M, K] times w [K, N], or times the transpose of w [N, K], in a's dtype."""
    BN: tl.constexpr = b_acc.shape[1]
    DTYPE: tl.constexpr = a.ptr.dtype.element_ty
    for k in range(0, K, S.BK):
        left = terms(load(a, row, k, M, K, S.BM, S.BK), DTYPE, S.TERMS)
        if TRANSPOSED:
            right = transposed(terms(load(w, col, k, N, K, BN, S.BK), DTYPE, S.TERMS))
        else:
            right = terms(load(w, k, col, K, N, S.BK, BN), DTYPE, S.TERMS)
        b_acc = dot(left, right, b_acc, S.TERMS, S)
        if a.ptr.dtype != w.ptr.dtype:
            b_acc = wait_for(b_acc)
    return b_acc


@triton.jit
def product(
    a: Matrix, w: Matrix, row: tl.tensor, col: tl.tensor, M: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BN: tl.constexpr, S: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return accumulate(tl.full([S.BM, BN], 0, tl.float32), a, w, row, col, M, N, K, S, TRANSPOSED)


@triton.jit
def _drop(
    b_value: tl.tensor, row: tl.tensor, col: tl.tensor, p_seed: tl.tensor, half_threshold: tl.tensor,
    rescale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    o_row, o_col = row + tl.arange(0, b_value.shape[0])[:, None], col + tl.arange(0, b_value.shape[1])[None, :]
    return tl.where(keep_mask(open_stream(p_seed, 0, half_threshold, True), o_row, o_col), b_value * rescale, 0.0)


@triton.jit
def _normal_cdf(b_z: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(b_z * 0.7071067811865476)


@triton.jit
def activate(
    b_z: tl.tensor, row: tl.tensor, col: tl.tensor, M: tl.tensor, hidden: Matrix, preact: Matrix,
    p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Activation and dropout of a block, storing what backward needs. Padding columns stay zero."""
    if S.ACTIVATION == "relu":
        b_z = tl.where(b_z < 0, 0.0, b_z)  # unlike a maximum, this keeps NaN
    elif S.ACTIVATION != "none":
        store(preact, row, col, M, S.RW, b_z)
        b_z = b_z * (_normal_cdf(b_z) if S.ACTIVATION == "gelu" else tl.sigmoid(b_z))
    if S.DROPOUT:
        b_z = _drop(b_z, row, col, p_seed, half_threshold, rescale)
    b_h = b_z.to(hidden.ptr.dtype.element_ty)
    store(hidden, row, col, M, S.RW, b_h)
    return b_h


@triton.jit
def activate_backward(
    b_dh: tl.tensor, row: tl.tensor, col: tl.tensor, M: tl.tensor, hidden: Matrix, preact: Matrix,
    p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, S: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From the gradient of `activate`'s result to that of its input."""
    if S.ACTIVATION == "relu":  # what was dropped or negative is zero in `hidden`
        b_h = load(hidden, row, col, M, S.RW, b_dh.shape[0], b_dh.shape[1])
        b_dz = tl.where(b_h <= 0, 0.0, b_dh * rescale)
    else:
        b_dz = b_dh
        if S.DROPOUT:
            b_dz = _drop(b_dh, row, col, p_seed, half_threshold, rescale)
        if S.ACTIVATION != "none":
            b_z = load(preact, row, col, M, S.RW, b_dh.shape[0], b_dh.shape[1]).to(tl.float32)
            if S.ACTIVATION == "gelu":
                b_dz *= _normal_cdf(b_z) + b_z * 0.3989422804014327 * tl.exp(-0.5 * b_z * b_z)
            else:
                b_sigmoid = tl.sigmoid(b_z)
                b_dz *= b_sigmoid * (1 + b_z * (1 - b_sigmoid))
    return b_dz


@triton.jit
def finish(
    b_y: tl.tensor, row: tl.tensor, col: tl.tensor, M: tl.tensor, p_up_bias: tl.tensor, residual: Matrix,
    out: Matrix, scale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Bias, scale and residual of a block of the output."""
    b_y = add_bias(b_y, p_up_bias, col, S.OUT) * scale
    if residual is not None:
        b_y += load(residual, row, col, M, S.OUT, S.BM, S.BN).to(tl.float32)
    store(out, row, col, M, S.OUT, b_y)
