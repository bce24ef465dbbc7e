"""The Triton LoRA kernels, split at the rank-r tensor. Names are as in `low_rank/triton_blocks.py`.

Each kernel serves all projections of an input. It takes their tensors in tuples, their `Sides` or `Ups`, and
the `Spec` of the one with the largest rank. `down` and `up` are dense.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.backends.rng_triton import keep_mask, open_stream
from peft_kernels.backends.wgmma_triton import wait_for
from peft_kernels.ops.low_rank.triton_blocks import Matrix, accumulate, add_bias, columns, load, product, store
from peft_kernels.ops.low_rank.triton_parts import load_sum
from peft_kernels.ops.low_rank.triton_terms import dot, terms, transposed


class Sides(NamedTuple):
    """The compile-time description of the projections, as x sees them. Each field has a value for each."""

    R: tuple[int, ...]
    RW: tuple[int, ...]
    STREAM: tuple[int, ...]
    DROPOUT: tuple[bool, ...]
    START: tuple[int, ...]  # the first column in the rank-r activations, or in their gradient
    PARTS: tuple[int, ...]  # of that gradient
    D_DOWN: tuple[int, ...]  # the first column of the parts of down's gradient, or -1 if nobody asked


class Product(NamedTuple):
    """The layer's own product, on the single route."""

    left: Matrix
    weight: Matrix


@triton.jit
def _kept(
    b_value: tl.tensor, row: tl.tensor, col: tl.tensor, p_seed: tl.tensor, half_thresholds: tl.tuple,
    SIDES: tl.constexpr, i: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if SIDES.DROPOUT[i]:
        o_row, o_col = row + tl.arange(0, b_value.shape[0])[:, None], col + tl.arange(0, b_value.shape[1])[None, :]
        m_keep = keep_mask(open_stream(p_seed, SIDES.STREAM[i], half_thresholds[i], True), o_row, o_col)
        b_value = tl.where(m_keep, b_value, tl.full(b_value.shape, 0, tl.float32).to(b_value.dtype))
    return b_value


@triton.jit
def _corner(M: tl.tensor, ACROSS: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row, and its band. Programs go down eight tiles before they go across, so that those in flight
    share rows and columns."""
    top, index = tl.program_id(0) // (8 * ACROSS) * 8, tl.program_id(0) % (8 * ACROSS)
    height = tl.minimum(tl.cdiv(M, S.BM) - top, 8)
    return (top + index % height) * S.BM, index // height


@triton.jit(do_not_specialize=["M"])
def lora_down(
    x: Matrix, downs: tl.tuple, hidden: Matrix, M: tl.tensor, p_seed: tl.tensor, half_thresholds: tl.tuple,
    factors: tl.tuple, S: tl.constexpr, SIDES: tl.constexpr,
) -> None:  # fmt: skip
    """One read of x gives every projection's rank-r activations."""
    RANK_TILES: tl.constexpr = (S.R + S.BR - 1) // S.BR
    DTYPE: tl.constexpr = hidden.ptr.dtype.element_ty
    row, r = tl.program_id(0) // RANK_TILES * S.BM, tl.program_id(0) % RANK_TILES * S.BR
    sums = ()
    for _ in tl.static_range(len(downs)):
        sums = sums + (tl.full([S.BM, S.BR], 0, tl.float32),)
    for k in range(0, S.IN, S.BK):
        b_x = load(x, row, k, M, S.IN, S.BM, S.BK)
        new = ()
        for i in tl.static_range(len(downs)):
            down = terms(load(Matrix(downs[i], S.IN), r, k, SIDES.R[i], S.IN, S.BR, S.BK), DTYPE, S.TERMS)
            kept = terms(_kept(b_x, row, k, p_seed, half_thresholds, SIDES, i), DTYPE, S.TERMS)
            new = new + (wait_for(dot(kept, transposed(down), sums[i], S.TERMS, S)),)
        sums = new
    for i in tl.static_range(len(downs)):
        if r < SIDES.RW[i]:
            store(columns(hidden, SIDES.START[i]), row, r, M, SIDES.RW[i], sums[i] * factors[i])


@triton.jit(do_not_specialize=["M"])
def lora_up(
    hidden: Matrix, ups: tl.tuple, biases: tl.tuple, bases: tl.tuple, own: Product, outs: tl.tuple, M: tl.tensor,
    scales: tl.tuple, S: tl.constexpr, THIN: tl.constexpr, UPS: tl.constexpr, BANDS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one update, in whose sums the layer's own product goes on. THIN steps along the rank."""
    row, band = _corner(M, BANDS, S)
    for i in tl.static_range(len(ups)):
        if (band >= UPS.FIRST[i]) & (band < UPS.FIRST[i] + UPS.SPANS[i]):
            col = (band - UPS.FIRST[i]) * S.BN
            b_y = scales[i] * product(
                columns(hidden, UPS.HIDDEN[i]), Matrix(ups[i], UPS.RW[i]), row, col, M, UPS.OUT[i], UPS.RW[i],
                S.BN, THIN, True,
            )  # fmt: skip
            if own is not None:
                b_y = accumulate(b_y, own.left, own.weight, row, col, M, UPS.OUT[i], S.IN, S, not TRANSPOSED)
            if bases[i] is not None:
                b_y += load(bases[i], row, col, M, UPS.OUT[i], S.BM, S.BN).to(tl.float32)
            store(outs[i], row, col, M, UPS.OUT[i], add_bias(b_y, biases[i], col, UPS.OUT[i]))


@triton.jit(do_not_specialize=["M"])
def lora_down_grad(
    d_x: Matrix, addend: Matrix, x: Matrix, downs: tl.tuple, d_hidden: Matrix, p_parts: tl.tensor, M: tl.tensor,
    p_seed: tl.tensor, half_thresholds: tl.tuple, factors: tl.tuple,
    S: tl.constexpr, SIDES: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One read of x, and one write of its gradient if the rank fits a tile. A program owns a band of columns and every
    n-th tile of rows, and leaves a float32 part of each down's gradient in [slots, WIDTH], short of its factor."""
    RANK_TILES: tl.constexpr = (S.R + S.BR - 1) // S.BR
    DTYPE: tl.constexpr = x.ptr.dtype.element_ty
    DX_TERMS: tl.constexpr = 1 if S.TERMS == 1 else 2
    col, r, slot = tl.program_id(0) // RANK_TILES * S.BN, tl.program_id(0) % RANK_TILES * S.BR, tl.program_id(1)
    sums, weights = (), ()
    for i in tl.static_range(len(factors)):
        sums = sums + (tl.full([S.BN, S.BR], 0, tl.float32),)
        if d_x is not None:
            b_down = load(Matrix(downs[i], S.IN), 0, col, SIDES.R[i], S.IN, S.BR, S.BN)
            weights = weights + (terms(b_down, DTYPE, DX_TERMS),)
    for row in range(slot * S.BM, M, tl.num_programs(1) * S.BM):
        b_x = load(x, row, col, M, S.IN, S.BM, S.BN)
        b_dx = tl.full([S.BM, S.BN], 0, tl.float32)
        new = ()
        for i in tl.static_range(len(factors)):
            own, rows = columns(d_hidden, SIDES.START[i]), tl.where(r < SIDES.RW[i], M, 0)
            d_h = terms(load_sum(own, row, r, rows, SIDES.RW[i], SIDES.PARTS[i], S.BM, S.BR), DTYPE, S.TERMS)
            b_sum = sums[i]
            if SIDES.D_DOWN[i] >= 0:
                kept = terms(_kept(b_x, row, col, p_seed, half_thresholds, SIDES, i), DTYPE, S.TERMS)
                b_sum = wait_for(dot(transposed(kept), d_h, b_sum, S.TERMS, S))
            new = new + (b_sum,)
            if d_x is not None:
                b_part = dot(d_h, weights[i], tl.full([S.BM, S.BN], 0, tl.float32), DX_TERMS, S)
                b_dx += _kept(b_part, row, col, p_seed, half_thresholds, SIDES, i) * factors[i]
        sums = new
        if addend is not None:
            b_dx += load(addend, row, col, M, S.IN, S.BM, S.BN).to(tl.float32)
        if d_x is not None:
            store(d_x, row, col, M, S.IN, b_dx)
    for i in tl.static_range(len(factors)):
        if SIDES.D_DOWN[i] >= 0:
            part = Matrix(p_parts + slot.to(tl.int64) * WIDTH + SIDES.D_DOWN[i], S.IN)
            store(part, r, col, SIDES.R[i], S.IN, tl.trans(sums[i]))


@triton.jit(do_not_specialize=["M"])
def lora_input_grad(
    d_x: Matrix, addend: Matrix, products: tl.tuple, downs: tl.tuple, d_hidden: Matrix, M: tl.tensor,
    p_seed: tl.tensor, half_thresholds: tl.tuple, factors: tl.tuple,
    S: tl.constexpr, THIN: tl.constexpr, SIDES: tl.constexpr, OUTS: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """One write of x's gradient, through every update and then through the layers' own weights, if any."""
    DTYPE: tl.constexpr = d_x.ptr.dtype.element_ty
    row, band = _corner(M, (S.IN + S.BN - 1) // S.BN, S)
    col = band * S.BN
    b_dx = tl.full([S.BM, S.BN], 0, tl.float32)
    for i in tl.static_range(len(downs)):
        own, b_part = columns(d_hidden, SIDES.START[i]), tl.full([S.BM, S.BN], 0, tl.float32)
        for r in range(0, SIDES.R[i], THIN.BK):
            d_h = terms(load_sum(own, row, r, M, SIDES.RW[i], SIDES.PARTS[i], S.BM, THIN.BK), DTYPE, THIN.TERMS)
            down = terms(load(Matrix(downs[i], S.IN), r, col, SIDES.R[i], S.IN, THIN.BK, S.BN), DTYPE, THIN.TERMS)
            b_part = dot(d_h, down, b_part, THIN.TERMS, S)
            if d_hidden.ptr.dtype != d_x.ptr.dtype:
                b_part = wait_for(b_part)
        b_dx += _kept(b_part, row, col, p_seed, half_thresholds, SIDES, i) * factors[i]
    for i in tl.static_range(len(products)):
        b_dx = accumulate(b_dx, products[i].left, products[i].weight, row, col, M, S.IN, OUTS[i], S, TRANSPOSED[i])
    if addend is not None:
        b_dx += load(addend, row, col, M, S.IN, S.BM, S.BN).to(tl.float32)
    store(d_x, row, col, M, S.IN, b_dx)
