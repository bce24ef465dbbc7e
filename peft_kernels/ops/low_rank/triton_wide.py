"""Triton kernels for larger ranks. Arithmetic bounds them: each is a matrix product with a fused ending."""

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


@triton.jit
def _corner(N: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Tiles of the same rows are neighbours: they share those rows in the cache, and the weights fit there."""
    ACROSS: tl.constexpr = (N + S.BN - 1) // S.BN
    return tl.program_id(0) // ACROSS * S.BM, tl.program_id(0) % ACROSS * S.BN


@triton.jit(do_not_specialize=["M", "half_threshold"])
def low_rank_down(
    x: Matrix, down: Matrix, p_down_bias: tl.tensor,
    M: tl.tensor, scale: tl.tensor, hidden: Matrix, preact: Matrix,
    p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    row, col = _corner(S.RW, S)
    b_z = add_bias(product(x, down, row, col, M, S.R, S.IN, S.BN, S, True), p_down_bias, col, S.R)
    activate(b_z, row, col, M, hidden, preact, p_seed, half_threshold, rescale, S)


@triton.jit(do_not_specialize=["M"])
def low_rank_up(
    hidden: Matrix, up: Matrix, p_up_bias: tl.tensor, residual: Matrix, out: Matrix,
    M: tl.tensor, scale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    row, col = _corner(S.OUT, S)
    finish(
        product(hidden, up, row, col, M, S.OUT, S.RW, S.BN, S, True), row, col, M, p_up_bias, residual, out, scale, S
    )


@triton.jit
def _store_sums(p_parts: tl.tensor, part: tl.tensor, col: tl.tensor, COLS: tl.constexpr, b_value: tl.tensor) -> None:
    o_col = col + tl.arange(0, b_value.shape[1])
    tl.store(p_parts + part.to(tl.int64) * COLS + o_col, tl.sum(b_value.to(tl.float32), 0), mask=o_col < COLS)


@triton.jit(do_not_specialize=["M", "half_threshold"])
def low_rank_hidden_grad(
    d_out: Matrix, up: Matrix, d_z: Matrix, p_down_bias: tl.tensor, p_up_bias: tl.tensor,
    M: tl.tensor, scale: tl.tensor, hidden: Matrix, preact: Matrix,
    p_seed: tl.tensor, half_threshold: tl.tensor, rescale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile of rows also leaves a float32 part of the biases' gradients, while its rows are in the cache."""
    row, col = _corner(S.RW, S)
    b_dh = product(d_out, up, row, col, M, S.RW, S.OUT, S.BN, S, False) * scale
    b_dz = activate_backward(b_dh, row, col, M, hidden, preact, p_seed, half_threshold, rescale, S)
    store(d_z, row, col, M, S.RW, b_dz)
    if p_down_bias is not None:
        _store_sums(p_down_bias, row // S.BM, col, S.R, b_dz)
    if p_up_bias is not None:
        for own in range(col, S.OUT, (S.RW + S.BN - 1) // S.BN * S.BN):
            _store_sums(p_up_bias, row // S.BM, own, S.OUT, load(d_out, row, own, M, S.OUT, S.BM, S.BN))
