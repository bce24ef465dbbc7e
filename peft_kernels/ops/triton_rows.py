"""Blocks of a dense matrix's rows, in a Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from peft_kernels.backends import rng, rng_triton

Dropout = tuple[Tensor | None, int, float]  # the seed, half the threshold, and the factor on what is kept


def dropout_of(seed: Tensor | None, rate: float) -> Dropout:
    return (None, 0, 1.0) if seed is None else (seed, rng.half_threshold(rate), 1 / (1 - rate))


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@triton.jit
def load_raw(p_matrix: tl.tensor, o_row: tl.tensor, o_col: tl.tensor, rows: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """With zeros outside. `o_row` is int64 [n, 1], and `o_col` is [1, m]."""
    return tl.load(p_matrix + o_row * COLS + o_col, (o_row < rows) & (o_col < COLS), 0.0)


@triton.jit
def load(p_matrix: tl.tensor, o_row: tl.tensor, o_col: tl.tensor, rows: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    return load_raw(p_matrix, o_row, o_col, rows, COLS).to(tl.float32)


@triton.jit
def store(
    p_matrix: tl.tensor, o_row: tl.tensor, o_col: tl.tensor, rows: tl.tensor, COLS: tl.constexpr, b_value: tl.tensor
) -> None:
    tl.store(p_matrix + o_row * COLS + o_col, b_value.to(p_matrix.dtype.element_ty), (o_row < rows) & (o_col < COLS))


@triton.jit
def drop(
    b_value: tl.tensor, o_row: tl.tensor, o_col: tl.tensor, p_seed: tl.tensor, half_threshold: tl.tensor,
    rescale: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if p_seed is not None:
        stream = rng_triton.open_stream(p_seed, 0, half_threshold, True)
        b_value = tl.where(rng_triton.keep_mask(stream, o_row, o_col), b_value * rescale, 0.0)
    return b_value
