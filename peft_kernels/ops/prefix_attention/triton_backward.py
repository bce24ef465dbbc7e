"""The Triton backward kernels. Each owns what it writes, so results repeat exactly; only a bias that
broadcasts has its gradient summed with atomics.

`attention_query_grad` runs first, because it also leaves each row's delta for the other two.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from peft_kernels.backends.rng_triton import PREFIX_COLUMN, Stream, keep_mask, open_stream
from peft_kernels.ops.prefix_attention.triton_forward import UNSPECIALIZED
from peft_kernels.ops.prefix_attention.triton_scores import (
    EDGE,
    INNER,
    PREFIX,
    Heads,
    Place,
    Rows,
    Rules,
    Term,
    edge_tile,
    exponent_scale,
    load_rows,
    locate,
    query_tile,
    rows_of,
    scores,
    span,
    store_rows,
    term_block,
    term_of,
)  # fmt: skip
from peft_kernels.ops.prefix_attention.triton_shared import earlier, length_of, stretch
from peft_kernels.ops.triton_packing import packed_tile


class Queries(NamedTuple):
    """One head's side of the backward pass, as a key tile walks over it."""

    q: Rows
    d_out: Rows
    p_lse: tl.tensor
    p_delta: tl.tensor


@triton.jit
def _score_grads(
    b_s: tl.tensor, b_dp: tl.tensor, b_lse: tl.tensor, b_delta: tl.tensor, o_q: tl.tensor, o_k: tl.tensor,
    keys: tl.tensor, rules: Rules, stream: Stream, rescale: tl.tensor, S: tl.constexpr, KIND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The weights that dropout keeps, the scores' gradient, and that gradient before the soft cap."""
    b_s, b_slope = scores(b_s, o_q, o_k, keys, rules, S, KIND)
    b_p = tl.exp2(b_s * exponent_scale(rules, S) - b_lse)
    if S.DROPOUT:
        o_col = o_k + (PREFIX_COLUMN if KIND == PREFIX else rules.place.k_start)
        m_keep = keep_mask(stream, o_q + rules.place.q_start, o_col)
        b_ds = b_p * (tl.where(m_keep, b_dp, 0.0) * rescale - b_delta)
        b_p = tl.where(m_keep, b_p, 0.0)
    else:
        b_ds = b_p * (b_dp - b_delta)
    return b_p, b_ds, b_ds * b_slope if S.SOFTCAP else b_ds


@triton.jit
def _query_step(
    b_dq: tl.tensor, b_q: tl.tensor, b_do: tl.tensor, b_lse: tl.tensor, b_delta: tl.tensor, o_q: tl.tensor,
    keys: Rows, values: Rows, first: tl.tensor, rules: Rules, stream: Stream, rescale: tl.tensor, d_bias: Term,
    S: tl.constexpr, KIND: tl.constexpr, WANT_Q: tl.constexpr, WANT_BIAS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BLOCK: tl.constexpr = S.BL if KIND == PREFIX else S.BK
    o_k = (first + tl.arange(0, BLOCK))[None, :]
    b_k = load_rows(keys, first, BLOCK, S, KIND == INNER)  # [BLOCK, BD]
    b_v = load_rows(values, first, BLOCK, S, KIND == INNER)
    b_s = tl.dot(b_q, tl.trans(b_k), input_precision=S.PRECISION)  # [BQ, BLOCK]
    b_dp = tl.dot(b_do, tl.trans(b_v), input_precision=S.PRECISION)
    _, b_ds, b_dqk = _score_grads(b_s, b_dp, b_lse, b_delta, o_q, o_k, keys.count, rules, stream, rescale, S, KIND)
    if WANT_BIAS:
        m_block = (o_q < rules.place.q_len) & (o_k < keys.count)
        tl.atomic_add(term_block(d_bias, o_q, o_k), b_ds, mask=m_block, sem="relaxed")
    if WANT_Q:
        b_dq = tl.dot(b_dqk.to(b_k.dtype), b_k, b_dq, input_precision=S.PRECISION)
    return b_dq


@triton.jit
def _over_keys(
    b_dq: tl.tensor, b_q: tl.tensor, b_do: tl.tensor, b_lse: tl.tensor, b_delta: tl.tensor, o_q: tl.tensor,
    first: tl.tensor, k: Heads, v: Heads, kv_head: tl.tensor, rules: Rules, stream: Stream, rescale: tl.tensor,
    d_bias: Term, S: tl.constexpr, WANT_Q: tl.constexpr, WANT_BIAS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    place = rules.place
    keys = rows_of(k, place.batch, kv_head, place.k_start, place.k_len, S)
    values = rows_of(v, place.batch, kv_head, place.k_start, place.k_len, S)
    tiles = span(rules, first, S, True)
    for start in range(tiles.inner_lo, tiles.inner_hi, S.BK):
        b_dq = _query_step(
            b_dq, b_q, b_do, b_lse, b_delta, o_q, keys, values, start,
            rules, stream, rescale, d_bias, S, INNER, WANT_Q, WANT_BIAS,
        )  # fmt: skip
    for n in range(tiles.edges):
        b_dq = _query_step(
            b_dq, b_q, b_do, b_lse, b_delta, o_q, keys, values, edge_tile(tiles, n, S.BK),
            rules, stream, rescale, d_bias, S, EDGE, WANT_Q, WANT_BIAS,
        )  # fmt: skip
    return b_dq


@triton.jit(do_not_specialize=UNSPECIALIZED)
def attention_query_grad(
    q: Heads, k: Heads, v: Heads, prefix_k: Heads, prefix_v: Heads, mask: Term, bias: Term,
    p_cu_q: tl.tensor, p_cu_k: tl.tensor, p_shared: tl.tensor, p_seed: tl.tensor,
    H: tl.tensor, Sq: tl.tensor, Sk: tl.tensor, L: tl.tensor, sequences: tl.tensor,
    behind: tl.tensor, ahead: tl.tensor, half_threshold: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, rescale: tl.tensor,
    d_out: Heads, p_lse: tl.tensor, p_delta: tl.tensor, out: Heads, p_gate: tl.tensor, p_d_gate: tl.tensor,
    d_q: Heads, d_bias: Term, S: tl.constexpr, WANT_Q: tl.constexpr, WANT_BIAS: tl.constexpr, ADDS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head, first = query_tile(H, Sq, p_cu_q, sequences, S)
    place = locate(sequence, p_cu_q, p_cu_k, Sq, Sk, S)
    if S.PACKED:
        if first >= place.q_len:
            return
    o_row = first + tl.arange(0, S.BQ)
    m_row = o_row < place.q_len
    o_stat = (place.batch * H + head).to(tl.int64) * Sq + place.q_start + o_row

    b_q = load_rows(rows_of(q, place.batch, head, place.q_start, place.q_len, S), first, S.BQ, S, False)
    b_do = load_rows(rows_of(d_out, place.batch, head, place.q_start, place.q_len, S), first, S.BQ, S, False)
    b_out = load_rows(rows_of(out, place.batch, head, place.q_start, place.q_len, S), first, S.BQ, S, False)
    b_lse = tl.load(p_lse + o_stat, mask=m_row, other=float("inf"))[:, None]
    b_delta = tl.sum(b_do.to(tl.float32) * b_out.to(tl.float32), 1)
    b_prefix_delta = b_delta
    if p_d_gate is not None:
        b_d_gate = tl.load(p_d_gate + o_stat, mask=m_row, other=0.0)
        b_delta += b_d_gate * tl.load(p_gate + o_stat, mask=m_row, other=0.0)
        b_prefix_delta = b_delta - b_d_gate
    tl.store(p_delta + o_stat, b_delta, mask=m_row)

    if WANT_Q or WANT_BIAS:
        rules = Rules(place, term_of(mask, place, head), term_of(bias, place, head), behind, ahead, scale, softcap)
        stream = open_stream(p_seed, place.batch * H + head, half_threshold, S.DROPOUT)
        own_d_bias = term_of(d_bias, place, head)
        kv_head = head // S.GROUP
        o_q = o_row[:, None]
        b_dq = tl.full([S.BQ, S.BD], 0, tl.float32)

        if S.BL > 0 and WANT_Q:
            keys, values = rows_of(prefix_k, sequence, kv_head, 0, L, S), rows_of(prefix_v, sequence, kv_head, 0, L, S)
            for start in range(0, L if S.LONG_PREFIX else 1, S.BL):
                b_dq = _query_step(
                    b_dq, b_q, b_do, b_lse, b_prefix_delta[:, None], o_q, keys, values, start,
                    rules, stream, rescale, own_d_bias, S, PREFIX, True, False,
                )  # fmt: skip

        if S.SHARED:
            length = length_of(p_cu_k, p_shared, sequence, Sk)
            holder, end = sequence, length
            while holder >= 0:
                own = stretch(rules, p_cu_k, p_shared, holder, end, length, Sk)
                b_dq = _over_keys(
                    b_dq, b_q, b_do, b_lse, b_delta[:, None], o_q, first, k, v, kv_head,
                    own, stream, rescale, own_d_bias, S, WANT_Q, WANT_BIAS,
                )  # fmt: skip
                holder, end = earlier(p_shared, holder)
        else:
            b_dq = _over_keys(
                b_dq, b_q, b_do, b_lse, b_delta[:, None], o_q, first, k, v, kv_head,
                rules, stream, rescale, own_d_bias, S, WANT_Q, WANT_BIAS,
            )  # fmt: skip
        if WANT_Q:
            grads, b_dq = rows_of(d_q, place.batch, head, place.q_start, place.q_len, S), b_dq * scale
            if ADDS:
                b_dq += load_rows(grads, first, S.BQ, S, False)
            store_rows(grads, first, b_dq, S.BQ, S)


@triton.jit
def _queries_of(
    q: Heads, d_out: Heads, p_lse: tl.tensor, p_delta: tl.tensor, place: Place, head: tl.tensor,
    H: tl.tensor, Sq: tl.tensor, S: tl.constexpr,
) -> Queries:  # fmt: skip
    o_stat = (place.batch * H + head).to(tl.int64) * Sq + place.q_start
    return Queries(
        rows_of(q, place.batch, head, place.q_start, place.q_len, S),
        rows_of(d_out, place.batch, head, place.q_start, place.q_len, S),
        p_lse + o_stat,
        p_delta + o_stat,
    )


@triton.jit
def _key_step(
    b_dk: tl.tensor, b_dv: tl.tensor, b_k: tl.tensor, b_v: tl.tensor, o_k: tl.tensor, keys: tl.tensor,
    queries: Queries, first: tl.tensor, rules: Rules, stream: Stream, rescale: tl.tensor,
    S: tl.constexpr, KIND: tl.constexpr, WANT_K: tl.constexpr, WANT_V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Scores are transposed here, keys down and queries across, so that they feed both sums as they are."""
    o_q = first + tl.arange(0, S.BQ)
    b_q = load_rows(queries.q, first, S.BQ, S, KIND == INNER)  # [BQ, BD]
    b_do = load_rows(queries.d_out, first, S.BQ, S, KIND == INNER)
    if KIND == INNER:
        b_lse, b_delta = tl.load(queries.p_lse + o_q), tl.load(queries.p_delta + o_q)
    else:
        b_lse = tl.load(queries.p_lse + o_q, mask=o_q < queries.q.count, other=0.0)
        b_lse = tl.where(o_q < queries.q.count, b_lse, float("inf"))
        b_delta = tl.load(queries.p_delta + o_q, mask=o_q < queries.q.count, other=0.0)
    b_s = tl.dot(b_k, tl.trans(b_q), input_precision=S.PRECISION)  # [BK, BQ]
    b_dp = tl.dot(b_v, tl.trans(b_do), input_precision=S.PRECISION)
    b_p, _, b_dqk = _score_grads(
        b_s, b_dp, b_lse[None, :], b_delta[None, :], o_q[None, :], o_k, keys, rules, stream, rescale, S, KIND
    )
    if WANT_V:
        b_dv = tl.dot(b_p.to(b_do.dtype), b_do, b_dv, input_precision=S.PRECISION)
    if WANT_K:
        b_dk = tl.dot(b_dqk.to(b_q.dtype), b_q, b_dk, input_precision=S.PRECISION)
    return b_dk, b_dv


@triton.jit
def _over_queries(
    b_dk: tl.tensor, b_dv: tl.tensor, b_k: tl.tensor, b_v: tl.tensor, o_k: tl.tensor, first: tl.tensor,
    queries: Queries, rules: Rules, stream: Stream, rescale: tl.tensor,
    S: tl.constexpr, WANT_K: tl.constexpr, WANT_V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    tiles, keys = span(rules, first, S, False), rules.place.k_len
    for start in range(tiles.inner_lo, tiles.inner_hi, S.BQ):
        b_dk, b_dv = _key_step(
            b_dk, b_dv, b_k, b_v, o_k, keys, queries, start, rules, stream, rescale, S, INNER, WANT_K, WANT_V
        )
    for n in range(tiles.edges):
        edge = edge_tile(tiles, n, S.BQ)
        b_dk, b_dv = _key_step(
            b_dk, b_dv, b_k, b_v, o_k, keys, queries, edge, rules, stream, rescale, S, EDGE, WANT_K, WANT_V
        )
    return b_dk, b_dv


@triton.jit(do_not_specialize=UNSPECIALIZED)
def attention_key_grad(
    q: Heads, k: Heads, v: Heads, prefix_k: Heads, prefix_v: Heads, mask: Term, bias: Term,
    p_cu_q: tl.tensor, p_cu_k: tl.tensor, p_shared: tl.tensor, p_seed: tl.tensor,
    H: tl.tensor, Sq: tl.tensor, Sk: tl.tensor, L: tl.tensor, sequences: tl.tensor,
    behind: tl.tensor, ahead: tl.tensor, half_threshold: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, rescale: tl.tensor,
    d_out: Heads, p_lse: tl.tensor, p_delta: tl.tensor,
    d_k: Heads, d_v: Heads, S: tl.constexpr, WANT_K: tl.constexpr, WANT_V: tl.constexpr,
) -> None:  # fmt: skip
    """One program a key tile, summing over the query heads that share it."""
    count = Sk // S.BK + sequences if S.PACKED else tl.cdiv(Sk, S.BK)
    if S.BANDED:  # the first keys have the most queries: start those of every head first
        tile, rest = tl.program_id(0) // (tl.num_programs(0) // count), tl.program_id(0) % (tl.num_programs(0) // count)
    else:
        tile, rest = tl.program_id(0) % count, tl.program_id(0) // count
    kv_head = rest % (H // S.GROUP)
    if S.PACKED:
        sequence, first = packed_tile(tile, p_cu_k, sequences, S.BK)
    else:
        sequence, first = rest // (H // S.GROUP), tile * S.BK
    place = locate(sequence, p_cu_q, p_cu_k, Sq, Sk, S)
    if S.PACKED:
        if first >= place.k_len:
            return

    o_k = (first + tl.arange(0, S.BK))[:, None]
    b_k = load_rows(rows_of(k, place.batch, kv_head, place.k_start, place.k_len, S), first, S.BK, S, False)
    b_v = load_rows(rows_of(v, place.batch, kv_head, place.k_start, place.k_len, S), first, S.BK, S, False)
    b_dk = tl.full([S.BK, S.BD], 0, tl.float32)
    b_dv = tl.full([S.BK, S.BD], 0, tl.float32)
    for member in range(S.GROUP):
        head = kv_head * S.GROUP + member
        rules = Rules(place, term_of(mask, place, head), term_of(bias, place, head), behind, ahead, scale, softcap)
        stream = open_stream(p_seed, place.batch * H + head, half_threshold, S.DROPOUT)
        if S.SHARED:  # its own sequence, and the next ones for as long as they share the tile's first key
            reader, end = sequence, length_of(p_cu_k, p_shared, sequence, Sk)
            before = tl.load(p_shared + sequence) + first
            while (end > before) & (reader < sequences):
                theirs = Rules(locate(reader, p_cu_q, p_cu_k, Sq, Sk, S), mask, bias, behind, ahead, scale, softcap)
                own = stretch(theirs, p_cu_k, p_shared, sequence, end, length_of(p_cu_k, p_shared, reader, Sk), Sk)
                queries = _queries_of(q, d_out, p_lse, p_delta, own.place, head, H, Sq, S)
                b_dk, b_dv = _over_queries(
                    b_dk, b_dv, b_k, b_v, o_k, first, queries, own, stream, rescale, S, WANT_K, WANT_V
                )
                reader += 1
                end = tl.minimum(end, tl.load(p_shared + tl.minimum(reader, sequences - 1)))
        else:
            queries = _queries_of(q, d_out, p_lse, p_delta, place, head, H, Sq, S)
            b_dk, b_dv = _over_queries(
                b_dk, b_dv, b_k, b_v, o_k, first, queries, rules, stream, rescale, S, WANT_K, WANT_V
            )
    if WANT_K:
        store_rows(rows_of(d_k, place.batch, kv_head, place.k_start, place.k_len, S), first, b_dk * scale, S.BK, S)
    if WANT_V:
        store_rows(rows_of(d_v, place.batch, kv_head, place.k_start, place.k_len, S), first, b_dv * rescale, S.BK, S)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "slots"])
def attention_prefix_grad(
    q: Heads, k: Heads, v: Heads, prefix_k: Heads, prefix_v: Heads, mask: Term, bias: Term,
    p_cu_q: tl.tensor, p_cu_k: tl.tensor, p_shared: tl.tensor, p_seed: tl.tensor,
    H: tl.tensor, Sq: tl.tensor, Sk: tl.tensor, L: tl.tensor, sequences: tl.tensor,
    behind: tl.tensor, ahead: tl.tensor, half_threshold: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, rescale: tl.tensor,
    d_out: Heads, p_lse: tl.tensor, p_delta: tl.tensor,
    d_k: Heads, d_v: Heads, slots: tl.tensor, S: tl.constexpr, WANT_K: tl.constexpr, WANT_V: tl.constexpr,
) -> None:  # fmt: skip
    """One program a prefix tile, query head and slot. It sums every `slots`-th sequence into its own
    float32 part of `d_k` and `d_v`, which are [slots, H, L, D]."""
    count = tl.cdiv(L, S.BK)
    first, rest = tl.program_id(0) % count * S.BK, tl.program_id(0) // count
    slot, head = rest // H, rest % H

    o_k = (first + tl.arange(0, S.BK))[:, None]
    b_k = load_rows(rows_of(prefix_k, slot, head // S.GROUP, 0, L, S), first, S.BK, S, False)
    b_v = load_rows(rows_of(prefix_v, slot, head // S.GROUP, 0, L, S), first, S.BK, S, False)
    b_dk = tl.full([S.BK, S.BD], 0, tl.float32)
    b_dv = tl.full([S.BK, S.BD], 0, tl.float32)
    for n in range(tl.cdiv(sequences - slot, slots)):
        place = locate(slot + n * slots, p_cu_q, p_cu_k, Sq, Sk, S)
        rules = Rules(place, mask, bias, behind, ahead, scale, softcap)
        stream = open_stream(p_seed, place.batch * H + head, half_threshold, S.DROPOUT)
        queries = _queries_of(q, d_out, p_lse, p_delta, place, head, H, Sq, S)
        for start in range(0, place.q_len, S.BQ):
            b_dk, b_dv = _key_step(
                b_dk, b_dv, b_k, b_v, o_k, L, queries, start, rules, stream, rescale, S, PREFIX, WANT_K, WANT_V
            )
    if WANT_K:
        store_rows(rows_of(d_k, slot, head, 0, L, S), first, b_dk * scale, S.BK, S)
    if WANT_V:
        store_rows(rows_of(d_v, slot, head, 0, L, S), first, b_dv * rescale, S.BK, S)
