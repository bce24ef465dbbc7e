"""RoPE's Triton kernels, and launching them. An output may be its own input.

q and k are each taken as a matrix with one head in a row. The first programs have blocks of q's, and the rest of k's.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from peft_kernels.backends import triton_runtime
from peft_kernels.backends.compiling import start
from peft_kernels.backends.tiles import FP_FUSION
from peft_kernels.backends.triton_runtime import block
from peft_kernels.ops.rope.call import Call
from peft_kernels.ops.triton_rows import dense

_ELEMENTS = 1024  # of a program, in each half of its heads


@triton.jit
def _halves(
    p_matrix: tl.tensor, o_first: tl.tensor, m_live: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    b_one, b_two = tl.load(p_matrix + o_first, m_live, 0.0), tl.load(p_matrix + o_first + SIZE // 2, m_live, 0.0)
    return b_one.to(tl.float32), b_two.to(tl.float32)


@triton.jit
def _heads(
    p_x: tl.tensor, p_weight: tl.tensor, p_d_out: tl.tensor, p_to: tl.tensor, p_cos: tl.tensor, p_sin: tl.tensor,
    eps: tl.tensor, shift: tl.tensor, rows: tl.tensor, positions: tl.tensor, program: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    """One block of heads: forward, or backward where there is an incoming gradient."""
    o_head, o_col = (program.to(tl.int64) * BR + tl.arange(0, BR))[:, None], tl.arange(0, BC)[None, :]
    o_row = (o_head // HEADS).to(tl.int32)
    o_first, m_live = o_head * SIZE + o_col, (o_row < rows) & (o_col < SIZE // 2)
    o_angle = (o_row % positions).to(tl.int64) * SIZE + o_col
    b_cos_one, b_cos_two = _halves(p_cos, o_angle, m_live, SIZE)  # [BR, BC], as is every half
    b_sin_one, b_sin_two = _halves(p_sin, o_angle, m_live, SIZE)
    if p_weight is not None or p_d_out is None:
        b_z_one, b_z_two = _halves(p_x, o_first, m_live, SIZE)
    if p_weight is not None:
        b_inverse = 1 / tl.sqrt_rn(tl.sum(b_z_one * b_z_one + b_z_two * b_z_two, 1, keep_dims=True) / SIZE + eps)
        b_z_one, b_z_two = b_z_one * b_inverse, b_z_two * b_inverse
        b_w_one, b_w_two = _halves(p_weight, o_col, o_col < SIZE // 2, SIZE)
        b_w_one, b_w_two = b_w_one + shift, b_w_two + shift
    if p_d_out is None:
        if p_weight is not None:
            b_z_one, b_z_two = b_z_one * b_w_one, b_z_two * b_w_two
        b_one, b_two = b_z_one * b_cos_one - b_z_two * b_sin_one, b_z_two * b_cos_two + b_z_one * b_sin_two
    else:
        b_d_one, b_d_two = _halves(p_d_out, o_first, m_live, SIZE)
        b_one, b_two = b_d_one * b_cos_one + b_d_two * b_sin_two, b_d_two * b_cos_two - b_d_one * b_sin_one
        if p_weight is not None:
            b_one, b_two = b_one * b_w_one, b_two * b_w_two
            b_along = tl.sum(b_one * b_z_one + b_two * b_z_two, 1, keep_dims=True) / SIZE
            b_one, b_two = (b_one - b_z_one * b_along) * b_inverse, (b_two - b_z_two * b_along) * b_inverse
    tl.store(p_to + o_first, b_one.to(p_to.dtype.element_ty), m_live)
    tl.store(p_to + o_first + SIZE // 2, b_two.to(p_to.dtype.element_ty), m_live)


@triton.jit(do_not_specialize=["rows", "positions", "q_programs"])
def rope_forward(
    p_q: tl.tensor, p_k: tl.tensor, p_cos: tl.tensor, p_sin: tl.tensor, p_q_weight: tl.tensor, p_k_weight: tl.tensor,
    p_q_out: tl.tensor, p_k_out: tl.tensor, eps: tl.tensor, shift: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    q_programs: tl.tensor, H: tl.constexpr, HKV: tl.constexpr, SIZE: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if program < q_programs:
        _heads(p_q, p_q_weight, None, p_q_out, p_cos, p_sin, eps, shift, rows, positions, program, H, SIZE, BR, BC)
    else:
        program -= q_programs
        _heads(p_k, p_k_weight, None, p_k_out, p_cos, p_sin, eps, shift, rows, positions, program, HKV, SIZE, BR, BC)


@triton.jit(do_not_specialize=["rows", "positions", "q_programs"])
def rope_backward(
    p_q: tl.tensor, p_k: tl.tensor, p_cos: tl.tensor, p_sin: tl.tensor, p_q_weight: tl.tensor, p_k_weight: tl.tensor,
    p_d_q_out: tl.tensor, p_d_k_out: tl.tensor, p_d_q: tl.tensor, p_d_k: tl.tensor, eps: tl.tensor, shift: tl.tensor,
    rows: tl.tensor, positions: tl.tensor, q_programs: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, SIZE: tl.constexpr, BR: tl.constexpr, BC: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if program < q_programs:
        _heads(p_q, p_q_weight, p_d_q_out, p_d_q, p_cos, p_sin, eps, shift, rows, positions, program, H, SIZE, BR, BC)
    else:
        program -= q_programs
        _heads(p_k, p_k_weight, p_d_k_out, p_d_k, p_cos, p_sin, eps, shift, rows, positions, program, HKV, SIZE, BR, BC)


@functools.cache
def _tile(q_width: int, k_width: int, size: int) -> tuple[int, int, int, int, int]:
    """The kernels' constants."""
    across = block(size // 2)
    return q_width // size, k_width // size, size, max(_ELEMENTS // across, 1), across


def forward(call: Call, q_out: Tensor, k_out: Tensor) -> None:
    q, k, cos, sin, q_weight, k_weight, size, eps, shift = call
    rows, q_width = q.shape
    heads, kv_heads, _, down, _ = tile = _tile(q_width, k.shape[1], size)
    q_programs, k_programs = -(-rows * heads // down), -(-rows * kv_heads // down)
    with triton_runtime.on_device(q):
        start(rope_forward, q_programs + k_programs)(
            q.contiguous(), k.contiguous(), cos.contiguous(), sin.contiguous(), dense(q_weight), dense(k_weight), q_out,
            k_out, float(eps), float(shift), rows, cos.shape[0], q_programs, *tile,
            num_warps=triton_runtime.warps(128, q), **FP_FUSION,
        )  # fmt: skip


def backward(call: Call, d_q_out: Tensor, d_k_out: Tensor, d_q: Tensor | None, d_k: Tensor | None) -> None:
    """A gradient that is not wanted gets no programs, so the same compiled kernel serves."""
    q, k, cos, sin, q_weight, k_weight, size, eps, shift = call
    rows, q_width = q.shape
    heads, kv_heads, _, down, _ = tile = _tile(q_width, k.shape[1], size)
    q_programs = 0 if d_q is None else -(-rows * heads // down)
    k_programs = 0 if d_k is None else -(-rows * kv_heads // down)
    inputs = (None, None) if q_weight is None else (q.contiguous(), k.contiguous())
    with triton_runtime.on_device(q):
        start(rope_backward, q_programs + k_programs)(
            *inputs, cos.contiguous(), sin.contiguous(), dense(q_weight), dense(k_weight), d_q_out.contiguous(),
            d_k_out.contiguous(), d_k if d_q is None else d_q, d_q if d_k is None else d_k, float(eps), float(shift),
            rows, cos.shape[0], q_programs, *tile,
            num_warps=triton_runtime.warps(128, q), **FP_FUSION,
        )  # fmt: skip
