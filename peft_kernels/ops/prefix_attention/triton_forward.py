"""The Triton forward kernel: one program a query tile, with an online softmax over prefix, then keys."""

import triton
import triton.language as tl

from peft_kernels.backends.rng_triton import PREFIX_COLUMN, Stream, keep_mask, open_stream
from peft_kernels.ops.prefix_attention.triton_scores import (
    EDGE,
    INNER,
    PREFIX,
    Heads,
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
    term_of,
)  # fmt: skip
from peft_kernels.ops.prefix_attention.triton_shared import earlier, length_of, stretch

# Arguments that change from call to call, and must not cause a compilation.
UNSPECIALIZED = ["H", "Sq", "Sk", "L", "sequences", "behind", "ahead", "half_threshold"]


@triton.jit
def _attend(
    b_acc: tl.tensor, b_max: tl.tensor, b_sum: tl.tensor, b_q: tl.tensor, o_q: tl.tensor,
    keys: Rows, values: Rows, first: tl.tensor, rules: Rules, stream: Stream, S: tl.constexpr, KIND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    BLOCK: tl.constexpr = S.BL if KIND == PREFIX else S.BK
    o_k = (first + tl.arange(0, BLOCK))[None, :]
    b_k = load_rows(keys, first, BLOCK, S, KIND == INNER)  # [BLOCK, BD]
    b_v = load_rows(values, first, BLOCK, S, KIND == INNER)
    b_s = tl.dot(b_q, tl.trans(b_k), input_precision=S.PRECISION)  # [BQ, BLOCK]
    b_s, _ = scores(b_s, o_q, o_k, keys.count, rules, S, KIND)

    b_new_max = tl.maximum(b_max, tl.max(b_s, 1) * exponent_scale(rules, S))
    b_p = tl.exp2(b_s * exponent_scale(rules, S) - b_new_max[:, None])
    b_decay = tl.exp2(b_max - b_new_max)
    b_sum = b_sum * b_decay + tl.sum(b_p, 1)
    if S.DROPOUT:
        o_col = o_k + (PREFIX_COLUMN if KIND == PREFIX else rules.place.k_start)
        b_p = tl.where(keep_mask(stream, o_q + rules.place.q_start, o_col), b_p, 0.0)
    b_acc = tl.dot(b_p.to(b_v.dtype), b_v, b_acc * b_decay[:, None], input_precision=S.PRECISION)
    return b_acc, b_new_max, b_sum


@triton.jit
def _over_keys(
    b_acc: tl.tensor, b_max: tl.tensor, b_sum: tl.tensor, b_q: tl.tensor, o_q: tl.tensor, first: tl.tensor,
    k: Heads, v: Heads, kv_head: tl.tensor, rules: Rules, stream: Stream, S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    place = rules.place
    keys = rows_of(k, place.batch, kv_head, place.k_start, place.k_len, S)
    values = rows_of(v, place.batch, kv_head, place.k_start, place.k_len, S)
    tiles = span(rules, first, S, True)
    for start in range(tiles.inner_lo, tiles.inner_hi, S.BK):
        b_acc, b_max, b_sum = _attend(b_acc, b_max, b_sum, b_q, o_q, keys, values, start, rules, stream, S, INNER)
    for n in range(tiles.edges):
        edge = edge_tile(tiles, n, S.BK)
        b_acc, b_max, b_sum = _attend(b_acc, b_max, b_sum, b_q, o_q, keys, values, edge, rules, stream, S, EDGE)
    return b_acc, b_max, b_sum


@triton.jit(do_not_specialize=UNSPECIALIZED)
def attention_forward(
    q: Heads, k: Heads, v: Heads, prefix_k: Heads, prefix_v: Heads, mask: Term, bias: Term,
    p_cu_q: tl.tensor, p_cu_k: tl.tensor, p_shared: tl.tensor, p_seed: tl.tensor,
    H: tl.tensor, Sq: tl.tensor, Sk: tl.tensor, L: tl.tensor, sequences: tl.tensor,
    behind: tl.tensor, ahead: tl.tensor, half_threshold: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, rescale: tl.tensor,
    out: Heads, p_lse: tl.tensor, p_gate: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head, first = query_tile(H, Sq, p_cu_q, sequences, S)
    place = locate(sequence, p_cu_q, p_cu_k, Sq, Sk, S)
    if S.PACKED:
        if first >= place.q_len:
            return
    rules = Rules(place, term_of(mask, place, head), term_of(bias, place, head), behind, ahead, scale, softcap)
    stream = open_stream(p_seed, place.batch * H + head, half_threshold, S.DROPOUT)
    kv_head = head // S.GROUP

    o_row = first + tl.arange(0, S.BQ)
    o_q = o_row[:, None]
    b_q = load_rows(rows_of(q, place.batch, head, place.q_start, place.q_len, S), first, S.BQ, S, False)
    b_acc = tl.full([S.BQ, S.BD], 0, tl.float32)
    b_max = tl.full([S.BQ], -1e30, tl.float32)  # finite, so that a tile of hidden keys gives 0 and not NaN
    b_sum = tl.full([S.BQ], 0, tl.float32)

    if S.BL > 0:
        keys, values = rows_of(prefix_k, sequence, kv_head, 0, L, S), rows_of(prefix_v, sequence, kv_head, 0, L, S)
        for start in range(0, L if S.LONG_PREFIX else 1, S.BL):
            b_acc, b_max, b_sum = _attend(b_acc, b_max, b_sum, b_q, o_q, keys, values, start, rules, stream, S, PREFIX)
    b_prefix_max, b_prefix_sum = b_max, b_sum

    if S.SHARED:
        length = length_of(p_cu_k, p_shared, sequence, Sk)
        holder, end = sequence, length
        while holder >= 0:
            own = stretch(rules, p_cu_k, p_shared, holder, end, length, Sk)
            b_acc, b_max, b_sum = _over_keys(b_acc, b_max, b_sum, b_q, o_q, first, k, v, kv_head, own, stream, S)
            holder, end = earlier(p_shared, holder)
    else:
        b_acc, b_max, b_sum = _over_keys(b_acc, b_max, b_sum, b_q, o_q, first, k, v, kv_head, rules, stream, S)

    m_blind = b_sum == 0
    b_sum = tl.where(m_blind, 1.0, b_sum)
    b_out = b_acc * (rescale / b_sum)[:, None]
    store_rows(rows_of(out, place.batch, head, place.q_start, place.q_len, S), first, b_out, S.BQ, S)
    o_stat = (place.batch * H + head).to(tl.int64) * Sq + place.q_start + o_row
    tl.store(p_lse + o_stat, tl.where(m_blind, float("inf"), b_max + tl.log2(b_sum)), mask=o_row < place.q_len)
    if p_gate is not None:
        b_gate = tl.div_rn(b_prefix_sum * tl.exp2(b_prefix_max - b_max), b_sum)
        tl.store(p_gate + o_stat, b_gate, mask=o_row < place.q_len)
