"""The norm's Triton kernels, and launching them. A program holds whole rows."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from peft_kernels.backends import triton_runtime
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import FP_FUSION
from peft_kernels.backends.triton_runtime import block, cdiv
from peft_kernels.ops.add_norm.call import Grads, Norm
from peft_kernels.ops.triton_rows import dense, drop, dropout_of, load, store


@triton.jit
def _normalised(
    b_z: tl.tensor, o_col: tl.tensor, eps: tl.tensor, RMS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With the inverse of each row's deviation."""
    if not RMS:
        b_z = tl.where(o_col < COLS, b_z - tl.sum(b_z, 1, keep_dims=True) / COLS, 0.0)
    b_inverse = 1 / tl.sqrt_rn(tl.sum(b_z * b_z, 1, keep_dims=True) / COLS + eps)
    return b_z * b_inverse, b_inverse


@triton.jit(do_not_specialize=["rows", "half_threshold"])
def add_norm_forward(
    p_x: tl.tensor, p_residual: tl.tensor, p_weight: tl.tensor, p_bias: tl.tensor, p_total: tl.tensor, p_out: tl.tensor,
    p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, eps: tl.tensor, shift: tl.tensor,
    rows: tl.tensor, RMS: tl.constexpr, COLS: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    o_row, o_col = (tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR))[:, None], tl.arange(0, BC)[None, :]
    b_z = drop(load(p_x, o_row, o_col, rows, COLS), o_row, o_col, p_seed, half_threshold, rescale)
    if p_residual is not None:
        b_z += load(p_residual, o_row, o_col, rows, COLS)
    if p_total is not None:  # the norm reads the sum as it is stored, which is what backward will see
        b_z = b_z.to(p_total.dtype.element_ty).to(tl.float32)
        store(p_total, o_row, o_col, rows, COLS, b_z)
    b_y, _ = _normalised(b_z, o_col, eps, RMS, COLS)
    b_y *= tl.load(p_weight + o_col, o_col < COLS, 0.0).to(tl.float32) + shift
    if p_bias is not None:
        b_y += tl.load(p_bias + o_col, o_col < COLS, 0.0).to(tl.float32)
    store(p_out, o_row, o_col, rows, COLS, b_y)


@triton.jit(do_not_specialize=["rows", "share", "half_threshold"])
def add_norm_backward(
    p_total: tl.tensor, p_weight: tl.tensor, p_d_out: tl.tensor, p_addend: tl.tensor, p_d_total: tl.tensor,
    p_d_x: tl.tensor, p_parts: tl.tensor, p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor,
    eps: tl.tensor, shift: tl.tensor, rows: tl.tensor, share: tl.tensor,
    RMS: tl.constexpr, COLS: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    slot, o_col = tl.program_id(0).to(tl.int64), tl.arange(0, BC)[None, :]
    b_d_weight, b_d_bias = tl.zeros([BR, BC], tl.float32), tl.zeros([BR, BC], tl.float32)
    for first in range(0, share, BR):
        o_row = (slot * share + first + tl.arange(0, BR))[:, None]
        b_z, b_inverse = _normalised(load(p_total, o_row, o_col, rows, COLS), o_col, eps, RMS, COLS)
        b_d = load(p_d_out, o_row, o_col, rows, COLS)
        if p_parts is not None:
            b_d_weight += tl.where(o_row < rows, b_d * b_z, 0.0)  # with an eps of 0, a row past the end is NaN
            b_d_bias += b_d
        b_d *= tl.load(p_weight + o_col, o_col < COLS, 0.0).to(tl.float32) + shift
        b_along = b_z * (tl.sum(b_d * b_z, 1, keep_dims=True) / COLS)
        if not RMS:
            b_d -= tl.sum(b_d, 1, keep_dims=True) / COLS
        b_d = (b_d - b_along) * b_inverse
        if p_addend is not None:
            b_d += load(p_addend, o_row, o_col, rows, COLS)
        if p_d_total is not None:
            store(p_d_total, o_row, o_col, rows, COLS, b_d)
        if p_d_x is not None:
            store(p_d_x, o_row, o_col, rows, COLS, drop(b_d, o_row, o_col, p_seed, half_threshold, rescale))
    if p_parts is not None:
        tl.store(p_parts + 2 * slot * COLS + o_col, tl.sum(b_d_weight, 0, keep_dims=True), o_col < COLS)
        tl.store(p_parts + (2 * slot + 1) * COLS + o_col, tl.sum(b_d_bias, 0, keep_dims=True), o_col < COLS)


@functools.cache
def _tile(cols: int) -> tuple[int, int, int]:
    """A program's rows, columns and warps."""
    across = block(cols)
    return max(2048 // across, 1), across, min(max(across // 512, 4), 16)


def slots(like: Tensor) -> int:
    rows, cols = like.shape
    return min(4 * triton_runtime.processors(like.device), cdiv(rows, _tile(cols)[0]))


def forward(
    x: Tensor, residual: Tensor | None, bias: Tensor | None, norm: Norm, total: Tensor | None, out: Tensor
) -> None:
    (rows, cols), (weight, seed, dropout, eps, rms, shift) = x.shape, norm
    down, across, warps = _tile(cols)
    with triton_runtime.on_device(x):
        start(add_norm_forward, -(-rows // down))(
            x.contiguous(), dense(residual), weight.contiguous(), dense(bias), total, out, *dropout_of(seed, dropout),
            float(eps), float(shift), rows, rms, cols, down, across, num_warps=warps, **FP_FUSION,
        )  # fmt: skip


def backward(total: Tensor, norm: Norm, d_out: Tensor, grads: Grads, addend: Tensor | None = None) -> None:
    """`addend` is the gradient that reaches the sum by the residual stream."""
    (rows, cols), (weight, seed, dropout, eps, rms, shift) = total.shape, norm
    down, across, warps = _tile(cols)
    programs = -(-rows // down) if grads.parts is None else grads.parts.shape[0]
    share = -(-rows // (programs * down)) * down
    with triton_runtime.on_device(total):
        start(add_norm_backward, programs)(
            total.contiguous(), weight.contiguous(), d_out.contiguous(), dense(addend), *grads,
            *dropout_of(seed, dropout), float(eps), float(shift), rows, share, rms, cols, down, across,
            num_warps=warps, **FP_FUSION,
        )  # fmt: skip
