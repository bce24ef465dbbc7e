"""What the Triton attention kernels share: finding a tile, what it can see, and its scores.

Names: `b_` a block of values, `p_` pointers, `o_` offsets, `m_` a mask. Upper case is known when compiling.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.ops.prefix_attention import call
from peft_kernels.ops.triton_packing import bounds, packed_tile

LOG2E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(call.HIDDEN)

# The kinds of tile. An INNER one is whole and visible throughout, so it checks nothing.
PREFIX, INNER, EDGE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Spec(NamedTuple):
    """The compile-time description of a call. Lengths are not in it, so they cause no compilation."""

    D: int
    BD: int  # D, rounded up to a tile's edge
    BQ: int
    BK: int
    BL: int  # the prefix's tile; 0 without a prefix
    LONG_PREFIX: bool  # more than one tile
    GROUP: int  # query heads per KV head
    MASK: bool
    MASK_ADDS: bool
    MASK_PER_QUERY: bool
    BIAS: bool
    BANDED: bool  # causal or windowed
    SOFTCAP: bool
    RAW: bool  # nothing touches the products before the softmax, so the scale joins its exponent
    DROPOUT: bool
    PACKED: bool
    SHARED: bool  # sequences begin with keys of earlier ones
    PRECISION: str


class Heads(NamedTuple):
    """A [B, H, S, D] tensor with dense rows."""

    ptr: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor


class Term(NamedTuple):
    """A mask or a bias, [B, H, Sq, Sk]. An axis that broadcasts has stride 0."""

    ptr: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    col: tl.tensor


class Rows(NamedTuple):
    """One head of one sequence."""

    ptr: tl.tensor
    stride: tl.tensor
    count: tl.tensor


class Place(NamedTuple):
    """Where a sequence lies."""

    batch: tl.tensor
    q_start: tl.tensor
    q_len: tl.tensor
    k_start: tl.tensor
    k_len: tl.tensor


class Rules(NamedTuple):
    """All that turns one head's products into scores."""

    place: Place
    mask: Term
    bias: Term
    behind: tl.tensor
    ahead: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor


class Span(NamedTuple):
    """Tiles to visit: the inner ones, and `edges` more that start at `lo` and step over the inner ones."""

    lo: tl.tensor
    inner_lo: tl.tensor
    inner_hi: tl.tensor
    edges: tl.tensor


@triton.jit
def locate(
    sequence: tl.tensor, p_cu_q: tl.tensor, p_cu_k: tl.tensor, Sq: tl.tensor, Sk: tl.tensor, S: tl.constexpr
) -> Place:
    zero = sequence * 0
    if S.PACKED:
        q_start, q_len = bounds(p_cu_q, sequence, Sq)
        k_start, k_len = bounds(p_cu_k, sequence, Sk)
        place = Place(zero, q_start, q_len, k_start, k_len)
    else:
        place = Place(sequence, zero, Sq, zero, Sk)
    return place


@triton.jit
def rows_of(t: Heads, batch: tl.tensor, head: tl.tensor, start: tl.tensor, count: tl.tensor, S: tl.constexpr) -> Rows:
    # Triton only notices multiples of 16. Showing it multiples of 8 keeps 16-byte loads at a head size of 40.
    UNIT: tl.constexpr = 8 if S.D % 8 == 0 else 1
    offset = batch.to(tl.int64) * t.batch + head.to(tl.int64) * t.head + tl.cast(start, tl.int64) * t.row
    return Rows(t.ptr + offset // UNIT * UNIT, tl.cast(t.row, tl.int32) // UNIT * UNIT, count)


@triton.jit
def _block(rows: Rows, first: tl.tensor, BLOCK: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    o_block = tl.arange(0, BLOCK)[:, None] * rows.stride + tl.arange(0, S.BD)[None, :]
    return rows.ptr + tl.cast(first, tl.int64) * rows.stride + o_block


@triton.jit
def load_rows(rows: Rows, first: tl.tensor, BLOCK: tl.constexpr, S: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    """[BLOCK, BD], zero past the edges."""
    m_d = tl.arange(0, S.BD)[None, :] < S.D
    if WHOLE and S.D == S.BD:
        b_rows = tl.load(_block(rows, first, BLOCK, S))
    elif WHOLE:
        b_rows = tl.load(_block(rows, first, BLOCK, S), mask=m_d, other=0.0)
    else:
        m_row = (first + tl.arange(0, BLOCK))[:, None] < rows.count
        b_rows = tl.load(_block(rows, first, BLOCK, S), mask=m_row & m_d, other=0.0)
    return b_rows


@triton.jit
def store_rows(rows: Rows, first: tl.tensor, b_rows: tl.tensor, BLOCK: tl.constexpr, S: tl.constexpr) -> None:
    m_block = ((first + tl.arange(0, BLOCK))[:, None] < rows.count) & (tl.arange(0, S.BD)[None, :] < S.D)
    tl.store(_block(rows, first, BLOCK, S), b_rows.to(rows.ptr.dtype.element_ty), mask=m_block)


@triton.jit
def term_of(t: Term, place: Place, head: tl.tensor) -> Term:
    """The term, moved to one head of one sequence."""
    offset = place.batch.to(tl.int64) * t.batch + head.to(tl.int64) * t.head
    offset += place.q_start.to(tl.int64) * t.row + place.k_start.to(tl.int64) * t.col
    return Term(t.ptr + offset, t.batch, t.head, t.row, t.col)


@triton.jit
def term_block(t: Term, o_q: tl.tensor, o_k: tl.tensor) -> tl.tensor:
    return t.ptr + o_q.to(tl.int64) * t.row + o_k.to(tl.int64) * t.col


@triton.jit
def _load_mask(rules: Rules, o_q: tl.tensor, o_k: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The mask as what it adds to the scores: -inf on hidden keys and past the edges."""
    m_block = o_k < rules.place.k_len
    if S.MASK_PER_QUERY:
        m_block = m_block & (o_q < rules.place.q_len)
        b_mask = tl.load(term_block(rules.mask, o_q, o_k), mask=m_block, other=0)
    else:
        b_mask = tl.load(rules.mask.ptr + o_k.to(tl.int64) * rules.mask.col, mask=m_block, other=0)
    if S.MASK_ADDS:
        b_adds = b_mask.to(tl.float32)
        b_adds = tl.where((b_adds <= HIDDEN) | ~m_block, -float("inf"), b_adds)
    else:
        b_adds = tl.where(b_mask != 0, 0.0, -float("inf"))
    return b_adds


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near 0 the closed form cancels, and a cap of 50 would multiply what it loses; there, the Taylor series.
    x2 = x * x
    series = 62 / 2835 + x2 * (-1382 / 155925 + x2 * (21844 / 6081075 + x2 * (-929569 / 638512875)))
    series = x + x * x2 * (-1 / 3 + x2 * (2 / 15 + x2 * (-17 / 315 + x2 * series)))
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2E))
    closed = (1 - decay) / (1 + decay)
    return tl.where(x2 < 0.25, series, tl.where(x < 0, -closed, closed))


@triton.jit
def exponent_scale(rules: Rules, S: tl.constexpr) -> tl.tensor:
    """What turns the result of `scores` into a power of 2."""
    return rules.scale * LOG2E if S.RAW else LOG2E


@triton.jit
def scores(
    b_s: tl.tensor, o_q: tl.tensor, o_k: tl.tensor, keys: tl.tensor, rules: Rules, S: tl.constexpr, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Scores from the products `b_s`, -inf where hidden, and the soft cap's slope.

    `o_q` and `o_k` are the tile's edges, one a column and one a row, in either order.
    """
    place = rules.place
    b_slope = 1.0
    if not S.RAW:
        b_s = b_s * rules.scale
    if S.SOFTCAP:
        b_tanh = _tanh(b_s / rules.softcap)
        b_s, b_slope = b_tanh * rules.softcap, 1 - b_tanh * b_tanh
    if S.BIAS and KIND != PREFIX:
        m_block = (o_q < place.q_len) & (o_k < place.k_len)
        b_bias = tl.load(term_block(rules.bias, o_q, o_k), mask=m_block, other=0.0).to(tl.float32)
        b_s = tl.where(b_bias <= HIDDEN, -float("inf"), b_s + b_bias)
    if KIND != INNER:
        m_seen = o_k < keys
        if S.BANDED and KIND == EDGE:
            o_own = o_q + (place.k_len - place.q_len)
            m_seen = m_seen & (o_k >= o_own - rules.behind) & (o_k <= o_own + rules.ahead)
        if S.MASK and KIND == EDGE:
            b_adds = _load_mask(rules, o_q, o_k, S)
            m_seen = m_seen & (b_adds != -float("inf"))
            if S.MASK_ADDS:
                b_s += b_adds
        b_s = tl.where(m_seen, b_s, -float("inf"))
    return b_s, b_slope


@triton.jit
def _hides(rules: Rules, o_own: tl.tensor, first: tl.tensor, S: tl.constexpr, OF_KEYS: tl.constexpr) -> tl.tensor:
    """Whether the mask hides the whole tile between `o_own` and the other axis from `first` on."""
    if OF_KEYS:
        b_adds = _load_mask(rules, o_own[:, None], (first + tl.arange(0, S.BK))[None, :], S)
    else:
        b_adds = _load_mask(rules, (first + tl.arange(0, S.BQ))[:, None], o_own[None, :], S)
    return tl.max((b_adds != -float("inf")).to(tl.int32)) == 0


@triton.jit
def span(rules: Rules, first: tl.tensor, S: tl.constexpr, OF_KEYS: tl.constexpr) -> Span:
    """The key tiles that the query tile at `first` sees; without OF_KEYS, the query tiles that see a key tile."""
    place = rules.place
    OWN: tl.constexpr = S.BQ if OF_KEYS else S.BK
    BLOCK: tl.constexpr = S.BK if OF_KEYS else S.BQ
    if OF_KEYS:
        own_len, length, back, forth = place.q_len, place.k_len, rules.behind, rules.ahead
    else:
        own_len, length, back, forth = place.k_len, place.q_len, rules.ahead, rules.behind

    # Some of the tile sees [lo, hi), and all of it sees [all_lo, all_hi).
    lo, hi, all_lo, all_hi = length * 0, length, length * 0, length
    if S.BANDED:
        start, last = first + length - own_len, tl.minimum(first + OWN, own_len) - 1 + length - own_len
        lo, hi = tl.maximum(start - back, 0), tl.minimum(last + forth + 1, length)
        all_lo, all_hi = tl.maximum(last - back, 0), tl.minimum(start + forth + 1, length)

    o_own = first + tl.arange(0, OWN)
    if S.MASK and S.MASK_PER_QUERY:  # drop hidden tiles from both ends; what is left reads the mask
        lo = lo // BLOCK * BLOCK
        while (lo < hi) & _hides(rules, o_own, lo, S, OF_KEYS):
            lo += BLOCK
        while (lo < hi) & _hides(rules, o_own, tl.maximum(hi - 1, 0) // BLOCK * BLOCK, S, OF_KEYS):
            hi = (hi - 1) // BLOCK * BLOCK
        all_hi = all_hi * 0
    elif S.MASK and OF_KEYS:  # padding: where the visible keys are one plain run, its inside needs no mask
        seen_lo, seen_hi, plain = length, length * 0, length * 0
        for chunk in range(lo, hi, 512):
            o_k = chunk + tl.arange(0, 512)
            b_adds = _load_mask(rules, o_k, o_k, S)
            seen_lo = tl.minimum(seen_lo, tl.min(tl.where(b_adds != -float("inf"), o_k, length)))
            seen_hi = tl.maximum(seen_hi, tl.max(tl.where(b_adds != -float("inf"), o_k + 1, 0)))
            plain += tl.sum((b_adds == 0).to(tl.int32))
        lo, hi = tl.maximum(lo, seen_lo), tl.minimum(hi, seen_hi)
        all_lo, all_hi = tl.maximum(all_lo, lo), tl.where(plain == seen_hi - seen_lo, tl.minimum(all_hi, hi), 0)
    elif S.MASK:
        b_adds = _load_mask(rules, o_own, o_own, S)
        hi = tl.where(tl.max((b_adds != -float("inf")).to(tl.int32)) == 0, 0, hi)
        all_hi = tl.where(tl.min((b_adds == 0).to(tl.int32)) == 0, 0, all_hi)

    if S.SHARED and not OF_KEYS:  # the rest of the tile holds keys that these queries do not share
        all_hi = tl.where(first + OWN > own_len, 0, all_hi)

    end = tl.where(hi > lo, tl.cdiv(hi, BLOCK), lo // BLOCK) * BLOCK
    lo = lo // BLOCK * BLOCK
    inner_lo = tl.minimum(tl.maximum(tl.cdiv(all_lo, BLOCK) * BLOCK, lo), end)
    inner_hi = tl.maximum(tl.minimum(tl.maximum(all_hi, 0) // BLOCK * BLOCK, end), inner_lo)
    return Span(lo, inner_lo, inner_hi, (end - lo - (inner_hi - inner_lo)) // BLOCK)


@triton.jit
def edge_tile(tiles: Span, n: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    first = tiles.lo + n * BLOCK
    return tl.where(first < tiles.inner_lo, first, first + tiles.inner_hi - tiles.inner_lo)


@triton.jit
def query_tile(
    H: tl.tensor, Sq: tl.tensor, p_cu_q: tl.tensor, sequences: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, head and first query. A head's tiles are neighbours, so they share its keys
    in the cache, and its last tile, the longest under a causal mask, starts first."""
    count = Sq // S.BQ + sequences if S.PACKED else tl.cdiv(Sq, S.BQ)
    tile, rest = count - 1 - tl.program_id(0) % count, tl.program_id(0) // count
    if S.PACKED:
        sequence, first = packed_tile(tile, p_cu_q, sequences, S.BQ)
    else:
        sequence, first = rest // H, tile * S.BQ
    return sequence, rest % H, first
