"""The activation's Triton kernels, and launching them."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from peft_kernels.backends import triton_runtime
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import FP_FUSION
from peft_kernels.backends.triton_runtime import block, cdiv
from peft_kernels.ops.activate.call import Call
from peft_kernels.ops.triton_rows import dense, drop, dropout_of, load, store

_ELEMENTS = 2048  # of a program


@triton.jit
def activated(b_z: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope."""
    b_value, b_slope = b_z, tl.full(b_z.shape, 1.0, tl.float32)
    if ACTIVATION == "relu":
        b_value, b_slope = tl.where(b_z < 0, 0.0, b_z), tl.where(b_z <= 0, 0.0, b_slope)
    elif ACTIVATION == "gelu":
        b_cdf = 0.5 + 0.5 * tl.erf(b_z * 0.7071067811865476)
        b_value, b_slope = b_z * b_cdf, b_cdf + b_z * 0.3989422804014327 * tl.exp(-0.5 * b_z * b_z)
    elif ACTIVATION == "silu":
        b_s = tl.sigmoid(b_z)
        b_value, b_slope = b_z * b_s, b_s * (1 + b_z * (1 - b_s))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        b_s = tl.sigmoid(1.5957691216 * b_z * (1 + 0.044715 * b_z * b_z))
        b_value, b_slope = b_z * b_s, b_s + b_z * b_s * (1 - b_s) * 1.5957691216 * (1 + 0.134145 * b_z * b_z)
    return b_value, b_slope


@triton.jit
def _block(COLS: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    across: tl.constexpr = (COLS + BC - 1) // BC
    o_row = (tl.program_id(0) // across).to(tl.int64) * BR + tl.arange(0, BR)
    return o_row[:, None], (tl.program_id(0) % across * BC + tl.arange(0, BC))[None, :]


@triton.jit(do_not_specialize=["rows", "half_threshold"])
def activate_forward(
    p_x: tl.tensor, p_up: tl.tensor, p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, rows: tl.tensor,
    p_out: tl.tensor, ACTIVATION: tl.constexpr, COLS: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    o_row, o_col = _block(COLS, BR, BC)
    b_h, _ = activated(load(p_x, o_row, o_col, rows, COLS), ACTIVATION)
    if p_up is not None:
        b_h *= load(p_up, o_row, o_col, rows, COLS)
    store(p_out, o_row, o_col, rows, COLS, drop(b_h, o_row, o_col, p_seed, half_threshold, rescale))


@triton.jit(do_not_specialize=["rows", "half_threshold"])
def activate_backward(
    p_x: tl.tensor, p_up: tl.tensor, p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, rows: tl.tensor,
    p_d_out: tl.tensor, p_d_x: tl.tensor, p_d_up: tl.tensor,
    ACTIVATION: tl.constexpr, COLS: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    o_row, o_col = _block(COLS, BR, BC)
    b_h, b_slope = activated(load(p_x, o_row, o_col, rows, COLS), ACTIVATION)
    b_d = drop(load(p_d_out, o_row, o_col, rows, COLS), o_row, o_col, p_seed, half_threshold, rescale)
    if p_d_up is not None:
        store(p_d_up, o_row, o_col, rows, COLS, b_d * b_h)
    if p_d_x is not None:
        if p_up is not None:
            b_d *= load(p_up, o_row, o_col, rows, COLS)
        store(p_d_x, o_row, o_col, rows, COLS, b_d * b_slope)


@functools.cache
def _tile(cols: int) -> tuple[int, int, int]:
    """A program's rows and columns, and the programs across a row."""
    across = min(block(cols), 256)
    return _ELEMENTS // across, across, cdiv(cols, across)


def forward(call: Call, out: Tensor) -> None:
    x, up, seed, activation, dropout = call
    rows, cols = x.shape
    down, across, programs = _tile(cols)
    with triton_runtime.on_device(x):
        start(activate_forward, -(-rows // down) * programs)(
            x.contiguous(), dense(up), *dropout_of(seed, dropout), rows, out, activation, cols, down, across,
            **FP_FUSION,
        )  # fmt: skip


def backward(call: Call, d_out: Tensor, d_x: Tensor | None, d_up: Tensor | None) -> None:
    x, up, seed, activation, dropout = call
    rows, cols = x.shape
    down, across, programs = _tile(cols)
    with triton_runtime.on_device(x):
        start(activate_backward, -(-rows // down) * programs)(
            x.contiguous(), dense(up), *dropout_of(seed, dropout), rows, d_out.contiguous(), d_x, d_up, activation,
            cols, down, across, **FP_FUSION,
        )  # fmt: skip
