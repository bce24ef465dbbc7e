"""Triton kernels that gate each tile of the weight between loading it and multiplying by it.

Names: `b_` a block of values, `p_` pointers, `o_` offsets, `m_` a mask. Upper case is known when compiling.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.backends.wgmma_triton import wait_for
from peft_kernels.ops.low_rank.triton_blocks import Matrix, load, store
from peft_kernels.ops.triton_packing import bounds, packed_tile


class Spec(NamedTuple):
    """The compile-time description of a call. No length is in it, so none causes a compilation."""

    OUT: int
    IN: int
    ROWS: int  # of the grid
    COLS: int
    BT: int  # tokens of a tile
    BO: int  # its rows of the weight
    BI: int  # its columns of the weight
    UO: int  # a power of two that divides both BO and a block's height: so many rows share every gate
    UI: int  # the same for columns
    PRECISION: str


@triton.jit
def _cells(p_gate: tl.tensor, sequence: tl.tensor, row: tl.tensor, col: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The multiplier of the weight's tile at (row, col). One value for each UO x UI of it."""
    o_row = tl.minimum((row + tl.arange(0, S.BO // S.UO) * S.UO) // (S.OUT // S.ROWS), S.ROWS - 1)
    o_col = tl.minimum((col + tl.arange(0, S.BI // S.UI) * S.UI) // (S.IN // S.COLS), S.COLS - 1)
    p_rows = p_gate + (tl.cast(sequence, tl.int64) * S.ROWS + o_row) * S.COLS
    return tl.load(p_rows[:, None] + o_col[None, :])


@triton.jit
def _stretch(b_cells: tl.tensor, S: tl.constexpr) -> tl.tensor:
    b_gates = tl.broadcast_to(b_cells[:, None, :, None], [S.BO // S.UO, S.UO, S.BI // S.UI, S.UI])
    return tl.reshape(b_gates, [S.BO, S.BI])


@triton.jit
def _tokens_of(sequence: tl.tensor, p_cu: tl.tensor, T: tl.tensor, N: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a sequence starts and ends."""
    if p_cu is None:
        start, length = sequence * (T // N), T // N
    else:
        start, length = bounds(p_cu, sequence, T)
    return start, start + length


@triton.jit(do_not_specialize=["T", "N"])
def hypergrid_product(
    a: Matrix, weight: Matrix, p_gate: tl.tensor, p_bias: tl.tensor, c: Matrix, p_cu: tl.tensor,
    T: tl.tensor, N: tl.tensor, S: tl.constexpr, FORWARD: tl.constexpr,
) -> None:  # fmt: skip
    """y from x, or d_x from d_y, over T tokens of N sequences.

    The result is computed turned. The gated tile is then the left operand, which may stay in registers, and few
    tokens make a narrow product and not a short one.
    """
    WIDTH: tl.constexpr = S.OUT if FORWARD else S.IN
    EDGE: tl.constexpr = S.BO if FORWARD else S.BI
    ACROSS: tl.constexpr = (WIDTH + EDGE - 1) // EDGE
    tile, own = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * EDGE  # neighbours share tokens in the cache
    if p_cu is None:
        sequence, first = tile // tl.cdiv(T // N, S.BT), tile % tl.cdiv(T // N, S.BT) * S.BT
    else:
        sequence, first = packed_tile(tile, p_cu, N, S.BT)
    start, end = _tokens_of(sequence, p_cu, T, N)
    token = start + first
    if token < end:
        b_c = tl.full([EDGE, S.BT], 0, tl.float32)
        b_cells = _cells(p_gate, sequence, own if FORWARD else 0, 0 if FORWARD else own, S)
        for k in range(0, S.IN if FORWARD else S.OUT, S.BI if FORWARD else S.BO):
            row, col = own if FORWARD else k, k if FORWARD else own
            b_w = load(weight, row, col, S.OUT, S.IN, S.BO, S.BI)
            b_w = (b_w * _stretch(b_cells, S)).to(b_w.dtype)
            # The next step's. Triton does not fetch so small a load ahead by itself.
            b_cells = _cells(p_gate, sequence, row if FORWARD else k + S.BO, k + S.BI if FORWARD else col, S)
            b_a = load(a, token, k, end, S.IN if FORWARD else S.OUT, S.BT, S.BI if FORWARD else S.BO)
            b_c = wait_for(tl.dot(b_w if FORWARD else tl.trans(b_w), tl.trans(b_a), b_c, input_precision=S.PRECISION))
        if p_bias is not None:
            o_out = own + tl.arange(0, EDGE)
            b_c += tl.load(p_bias + o_out, mask=o_out < WIDTH, other=0.0).to(tl.float32)[:, None]
        store(c, token, own, end, WIDTH, tl.trans(b_c.to(c.ptr.dtype.element_ty)))


@triton.jit
def _membership(first: tl.tensor, EDGE: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """[EDGE, SPAN]: whether a tile's i-th row, or column, lies in the j-th block that the tile touches."""
    return ((first + tl.arange(0, EDGE)) // BLOCK - first // BLOCK)[:, None] == tl.arange(0, SPAN)[None, :]


@triton.jit
def _touched(
    first: tl.tensor, EDGE: tl.constexpr, BLOCK: tl.constexpr, COUNT: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The blocks that a tile touches along one axis, which of each one's tiles it is, and a mask."""
    o_block = first // BLOCK + tl.arange(0, SPAN)
    return o_block, first // EDGE - o_block * BLOCK // EDGE, (o_block < COUNT) & (o_block * BLOCK < first + EDGE)


@triton.jit(do_not_specialize=["T", "N"])
def hypergrid_weight_grad(
    d_y: Matrix, x: Matrix, weight: Matrix, p_gate: tl.tensor, d_weight: Matrix, p_parts: tl.tensor, p_cu: tl.tensor,
    T: tl.tensor, N: tl.tensor, S: tl.constexpr, PARTS: tl.constexpr, SPANS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of m = d_y^T x for each sequence in turn. d_weight sums m * gate, and d_gate blocks of m * weight.

    A block may lie in several tiles, so p_parts is [N, PARTS[0], PARTS[1], ROWS, COLS], to be summed.
    """
    DOWN: tl.constexpr = (S.OUT + S.BO - 1) // S.BO
    HIGH: tl.constexpr = S.OUT // S.ROWS
    WIDE: tl.constexpr = S.IN // S.COLS
    row, col = tl.program_id(0) % DOWN * S.BO, tl.program_id(0) // DOWN * S.BI
    b_dw = tl.full([S.BO, S.BI], 0, tl.float32)
    for sequence in range(0, N):
        start, end = _tokens_of(sequence, p_cu, T, N)
        b_cells = _cells(p_gate, sequence, row, col, S)
        b_m = tl.full([S.BO, S.BI], 0, tl.float32)
        for token in range(start, end, S.BT):
            b_dy = load(d_y, token, row, end, S.OUT, S.BT, S.BO)
            b_x = load(x, token, col, end, S.IN, S.BT, S.BI)
            b_m = tl.dot(tl.trans(b_dy), b_x, b_m, input_precision=S.PRECISION)
        if d_weight is not None:
            b_dw += b_m * _stretch(b_cells.to(tl.float32), S)
        if p_parts is not None:
            # Two thin products with matrices of ones sum the blocks, however those lie in the tile.
            b_w = load(weight, row, col, S.OUT, S.IN, S.BO, S.BI)
            b_across = _membership(col, S.BI, WIDE, SPANS[1]).to(b_w.dtype)
            b_down = tl.trans(_membership(row, S.BO, HIGH, SPANS[0]).to(b_w.dtype))
            b_sums = tl.dot((b_m * b_w.to(tl.float32)).to(b_w.dtype), b_across, input_precision=S.PRECISION)
            b_sums = tl.dot(b_down, b_sums.to(b_w.dtype), input_precision=S.PRECISION)
            o_row, o_down, m_row = _touched(row, S.BO, HIGH, S.ROWS, SPANS[0])
            o_col, o_across, m_col = _touched(col, S.BI, WIDE, S.COLS, SPANS[1])
            o_part = (tl.cast(sequence, tl.int64) * PARTS[0] + o_down[:, None]) * PARTS[1] + o_across[None, :]
            p_sums = p_parts + (o_part * S.ROWS + o_row[:, None]) * S.COLS + o_col[None, :]
            tl.store(p_sums, b_sums, mask=m_row[:, None] & m_col[None, :])
    if d_weight is not None:
        store(d_weight, row, col, S.OUT, S.IN, b_dw)
