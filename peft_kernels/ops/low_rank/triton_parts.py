"""Triton kernels that LoRA and the bottleneck share: the gradients of `up`, left in float32 parts, and their sum.

The parts of hidden's gradient lie side by side in a [M, ...] matrix. Those of the weights' gradients lie in
[slots, ...], with a row for each slot of d_out's rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.backends.wgmma_triton import wait_for
from peft_kernels.ops.low_rank.triton_blocks import Matrix, block_at, columns, load, store
from peft_kernels.ops.low_rank.triton_terms import dot, terms, transposed

# Every band of x's columns reads all parts of hidden's gradient, so a projection has few, however wide its output.
MAX_PARTS = tl.constexpr(8)


class Ups(NamedTuple):
    """The compile-time description of the projections' `up`. Each field has a value for each."""

    OUT: tuple[int, ...]
    R: tuple[int, ...]
    RW: tuple[int, ...]
    HIDDEN: tuple[int, ...]  # the first column in hidden
    FIRST: tuple[int, ...]  # the first span of columns, counted over all projections
    SPANS: tuple[int, ...]  # each leaves one part of hidden's gradient
    SPAN: tuple[int, ...] = ()  # columns in each
    D_HIDDEN: tuple[int, ...] = ()  # the first column of each gradient's parts, or -1 if nobody asked
    D_UP: tuple[int, ...] = ()
    D_BIAS: tuple[int, ...] = ()


@triton.jit
def load_sum(
    parts: Matrix, row: tl.tensor, r: tl.tensor, M: tl.tensor,
    RW: tl.constexpr, PARTS: tl.constexpr, BM: tl.constexpr, BR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block of hidden's gradient. Added one by one, the parts would be added again by each warp of a product."""
    if PARTS == 1:
        b_sum = load(parts, row, r, M, RW, BM, BR)
    else:
        p_block, m_block = block_at(parts, row, r, M, RW, BM, BR)
        o_part = tl.arange(0, 2 if PARTS == 2 else 4 if PARTS <= 4 else MAX_PARTS)[:, None, None]
        m_parts = m_block[None, :, :] & (o_part < PARTS)
        b_sum = tl.sum(tl.load(p_block[None, :, :] + o_part * RW, mask=m_parts, other=0.0), 0)
    return b_sum


@triton.jit
def _span_grads(
    d_out: Matrix, p_up: tl.tensor, hidden: Matrix, M: tl.tensor, d_hidden: Matrix, p_parts: tl.tensor,
    span: tl.tensor, r: tl.tensor, S: tl.constexpr, U: tl.constexpr, i: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = hidden.ptr.dtype.element_ty
    BIAS_TERMS: tl.constexpr = 1 if d_out.ptr.dtype == hidden.ptr.dtype else 3
    first = span * U.SPAN[i]
    for col in range(first, tl.minimum(first + U.SPAN[i], U.OUT[i]), S.BN):
        if U.D_HIDDEN[i] >= 0:
            up = terms(load(Matrix(p_up, U.RW[i]), col, r, U.OUT[i], U.RW[i], S.BN, S.BR), DTYPE, S.TERMS)
        b_d_up = tl.full([S.BN, S.BR], 0, tl.float32)
        b_d_bias = tl.full([S.BN, 16], 0, tl.float32)
        for row in range(tl.program_id(1) * S.BM, M, tl.num_programs(1) * S.BM):
            b_dy = load(d_out, row, col, M, U.OUT[i], S.BM, S.BN)
            d_y = terms(b_dy, DTYPE, S.TERMS)
            if U.D_HIDDEN[i] >= 0:
                part = columns(d_hidden, U.D_HIDDEN[i] + span * U.RW[i])
                b_dh = tl.full([S.BM, S.BR], 0, tl.float32)
                if U.SPAN[i] > S.BN:  # this program stored the sum over its earlier bands
                    b_dh = load(part, row, r, tl.where(col > first, M, 0), U.RW[i], S.BM, S.BR)
                store(part, row, r, M, U.RW[i], dot(d_y, up, b_dh, S.TERMS, S))
            if U.D_UP[i] >= 0:
                h = terms(load(columns(hidden, U.HIDDEN[i]), row, r, M, U.RW[i], S.BM, S.BR), DTYPE, S.TERMS)
                b_d_up = dot(transposed(d_y), h, b_d_up, S.TERMS, S)
            if U.D_BIAS[i] >= 0:  # a product with ones: the tensor cores are idle, and need no shuffles
                whole = transposed(terms(b_dy, DTYPE, BIAS_TERMS))
                b_ones = tl.full([S.BM, 16], 1, tl.float32).to(whole[0].dtype)
                b_d_bias = dot(whole, (b_ones,), b_d_bias, BIAS_TERMS, S)
            if S.TERMS == 1 and BIAS_TERMS > 1:
                b_d_up = wait_for(b_d_up)
        if U.D_UP[i] >= 0:
            store(Matrix(p_parts + U.D_UP[i], U.R[i]), col, r, U.OUT[i], U.R[i], b_d_up)
        if U.D_BIAS[i] >= 0:
            store(Matrix(p_parts + U.D_BIAS[i], 1), col, 0, tl.where(r == 0, U.OUT[i], 0), 1, b_d_bias)
        if U.SPAN[i] > S.BN:
            tl.debug_barrier()  # another thread may load what this one stored


@triton.jit(do_not_specialize=["M"])
def low_rank_up_grad(
    d_outs: tl.tuple, ups: tl.tuple, hidden: Matrix, M: tl.tensor, d_hidden: Matrix, p_parts: tl.tensor,
    S: tl.constexpr, UPS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One read of each d_out. A program owns a span of columns, which it takes band by band, and every n-th tile of
    rows. WIDTH is that of the weights' parts."""
    RANK_TILES: tl.constexpr = (S.R + S.BR - 1) // S.BR
    span, r = tl.program_id(0) // RANK_TILES, tl.program_id(0) % RANK_TILES * S.BR
    if p_parts is not None:
        p_parts += tl.program_id(1).to(tl.int64) * WIDTH
    for i in tl.static_range(len(d_outs)):
        if (span >= UPS.FIRST[i]) & (span < UPS.FIRST[i] + UPS.SPANS[i]) & (r < UPS.R[i]):
            _span_grads(d_outs[i], ups[i], hidden, M, d_hidden, p_parts, span - UPS.FIRST[i], r, S, UPS, i)


class Sums(NamedTuple):
    """Gradients and their parts. The sizes are no constants, so layers of all widths share a kernel."""

    p_parts: tl.tensor
    totals: tl.tuple
    ends: tl.tuple  # of each gradient's columns in the parts
    factors: tl.tuple


@triton.jit
def _sum_slots(
    sums: Sums, slots: tl.tensor, col: tl.tensor, BS: tl.constexpr, BN: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """Returns `col` as the next parts count it."""
    width = sums.ends[len(sums.ends) - 1] // VECTOR * VECTOR
    if (col >= 0) & (col < width):
        o_col = col + tl.arange(0, BN)
        b_total = tl.full([BS, BN], 0, tl.float32)
        for slot in range(0, slots, BS):
            o_slot = (slot + tl.arange(0, BS)).to(tl.int64)[:, None]
            m_block = (o_slot < slots) & (o_col < width)[None, :]
            b_total += tl.load(sums.p_parts + o_slot * width + o_col[None, :], mask=m_block, other=0.0)
        b_sum = tl.sum(b_total, 0)
        for i in tl.static_range(len(sums.totals)):
            o_own = o_col if i == 0 else o_col - sums.ends[i - 1]
            b_own = (b_sum * sums.factors[i]).to(sums.totals[i].dtype.element_ty)
            tl.store(sums.totals[i] + o_own, b_own, mask=(o_own >= 0) & (o_col < sums.ends[i]))
    return col - (width + BN - 1) // BN * BN


@triton.jit(do_not_specialize=["down_slots", "up_slots"])
def low_rank_sum_parts(
    down: Sums, up: Sums, down_slots: tl.tensor, up_slots: tl.tensor, BS: tl.constexpr, BN: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """All weights' gradients in one launch, summed in a fixed order. VECTOR divides the widths of the parts."""
    col = tl.program_id(0) * BN
    if down is not None:
        col = _sum_slots(down, down_slots, col, BS, BN, VECTOR)
    if up is not None:
        _sum_slots(up, up_slots, col, BS, BN, VECTOR)
