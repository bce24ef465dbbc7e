"""The Triton LoRA kernels, split at the rank-r tensor. Names are as in `low_rank/triton_blocks.py`.

A kernel that touches x or its gradient serves all projections: it takes a `Side` for each, and the `Spec`
of the one with the largest rank.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.backends.rng_triton import keep_mask, open_stream
from peft_kernels.backends.wgmma_triton import wait_for
from peft_kernels.ops.low_rank.triton_blocks import Matrix, accumulate, add_bias, load, product, store


class Side(NamedTuple):
    """A projection, as x sees it."""

    down: Matrix
    narrow: Matrix  # the rank-r activations, or in backward their gradient
    factor: tl.tensor  # for what is made of x or for it
    stream: tl.tensor
    half_threshold: tl.tensor
    R: tl.constexpr
    RW: tl.constexpr
    DROPOUT: tl.constexpr


class Product(NamedTuple):
    """The layer's own product, on the single route."""

    left: Matrix
    weight: Matrix


@triton.jit
def _kept(b_value: tl.tensor, row: tl.tensor, col: tl.tensor, side: Side, p_seed: tl.tensor) -> tl.tensor:
    if side.DROPOUT:
        o_row, o_col = row + tl.arange(0, b_value.shape[0])[:, None], col + tl.arange(0, b_value.shape[1])[None, :]
        m_keep = keep_mask(open_stream(p_seed, side.stream, side.half_threshold, True), o_row, o_col)
        b_value = tl.where(m_keep, b_value, tl.full(b_value.shape, 0, tl.float32).to(b_value.dtype))
    return b_value


@triton.jit
def _corner(M: tl.tensor, N: tl.constexpr, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Programs go down eight tiles before they go across, so that those in flight share rows and columns."""
    BAND: tl.constexpr = 8 * ((N + S.BN - 1) // S.BN)
    top, index = tl.program_id(0) // BAND * 8, tl.program_id(0) % BAND
    height = tl.minimum(tl.cdiv(M, S.BM) - top, 8)
    return (top + index % height) * S.BM, index // height * S.BN


@triton.jit(do_not_specialize=["M"])
def lora_down(x: Matrix, sides: tl.tuple, p_seed: tl.tensor, M: tl.tensor, S: tl.constexpr) -> None:
    """One read of x gives every projection's rank-r activations."""
    RANK_TILES: tl.constexpr = (S.R + S.BR - 1) // S.BR
    row, r = tl.program_id(0) // RANK_TILES * S.BM, tl.program_id(0) % RANK_TILES * S.BR
    sums = ()
    for _ in tl.static_range(len(sides)):
        sums = sums + (tl.full([S.BM, S.BR], 0, tl.float32),)
    for k in range(0, S.IN, S.BK):
        b_x = load(x, row, k, M, S.IN, S.BM, S.BK)
        new = ()
        for i in tl.static_range(len(sides)):
            b_down = load(sides[i].down, r, k, sides[i].R, S.IN, S.BR, S.BK)
            b_kept = _kept(b_x, row, k, sides[i], p_seed).to(b_down.dtype)
            new = new + (wait_for(tl.dot(b_kept, tl.trans(b_down), sums[i], input_precision=S.PRECISION)),)
        sums = new
    for i in tl.static_range(len(sides)):
        if r < sides[i].RW:
            store(sides[i].narrow, row, r, M, sides[i].RW, sums[i] * sides[i].factor)


@triton.jit(do_not_specialize=["M"])
def lora_up(
    hidden: Matrix, up: Matrix, p_bias: tl.tensor, base: Matrix, own: Product, out: Matrix,
    M: tl.tensor, scale: tl.tensor, S: tl.constexpr, THIN: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of the update, in whose sums the layer's own product goes on. THIN steps along the rank."""
    row, col = _corner(M, S.OUT, S)
    b_y = product(hidden, up, row, col, M, S.OUT, S.RW, S.BN, THIN, True) * scale
    if own is not None:
        b_y = accumulate(b_y, own.left, own.weight, row, col, M, S.OUT, S.IN, S, not TRANSPOSED)
    if base is not None:
        b_y += load(base, row, col, M, S.OUT, S.BM, S.BN).to(tl.float32)
    store(out, row, col, M, S.OUT, add_bias(b_y, p_bias, col, S.OUT))


@triton.jit(do_not_specialize=["M"])
def lora_down_grad(
    x: Matrix, sides: tl.tuple, p_seed: tl.tensor, M: tl.tensor, parts: tl.tuple,
    S: tl.constexpr,
) -> None:  # fmt: skip
    """One read of x. A program owns a band of columns and every n-th tile of rows, and leaves a float32 part
    of each projection's gradient, [slots, R, IN]."""
    RANK_TILES: tl.constexpr = (S.R + S.BR - 1) // S.BR
    col, r, slot = tl.program_id(0) // RANK_TILES * S.BN, tl.program_id(0) % RANK_TILES * S.BR, tl.program_id(1)
    sums = ()
    for _ in tl.static_range(len(sides)):
        sums = sums + (tl.full([S.BN, S.BR], 0, tl.float32),)
    for row in range(slot * S.BM, M, tl.num_programs(1) * S.BM):
        b_x = load(x, row, col, M, S.IN, S.BM, S.BN)
        new = ()
        for i in tl.static_range(len(sides)):
            b_dh = load(sides[i].narrow, row, r, tl.where(r < sides[i].RW, M, 0), sides[i].RW, S.BM, S.BR)
            b_kept = _kept(b_x, row, col, sides[i], p_seed).to(b_dh.dtype)
            new = new + (wait_for(tl.dot(tl.trans(b_kept), b_dh, sums[i], input_precision=S.PRECISION)),)
        sums = new
    for i in tl.static_range(len(sides)):
        own = Matrix(parts[i] + slot.to(tl.int64) * sides[i].R * S.IN, S.IN)
        store(own, r, col, sides[i].R, S.IN, tl.trans(sums[i]) * sides[i].factor)


@triton.jit(do_not_specialize=["M"])
def lora_input_grad(
    d_x: Matrix, sides: tl.tuple, p_seed: tl.tensor, M: tl.tensor, products: tl.tuple,
    S: tl.constexpr, OUTS: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """One write of x's gradient, through every update and then through the layers' own weights, if any."""
    row, col = _corner(M, S.IN, S)
    STEP: tl.constexpr = S.BR if S.BR < S.BK else S.BK
    b_dx = tl.full([S.BM, S.BN], 0, tl.float32)
    for i in tl.static_range(len(sides)):
        b_part = tl.full([S.BM, S.BN], 0, tl.float32)
        for r in range(0, sides[i].R, STEP):
            b_dh = load(sides[i].narrow, row, r, M, sides[i].RW, S.BM, STEP)
            b_down = load(sides[i].down, r, col, sides[i].R, S.IN, STEP, S.BN)
            b_part = tl.dot(b_dh, b_down, b_part, input_precision=S.PRECISION)
        b_dx += _kept(b_part, row, col, sides[i], p_seed) * sides[i].factor
    for i in tl.static_range(len(products)):
        b_dx = accumulate(b_dx, products[i].left, products[i].weight, row, col, M, S.IN, OUTS[i], S, TRANSPOSED[i])
    store(d_x, row, col, M, S.IN, b_dx)
