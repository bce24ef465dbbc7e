"""The Triton backward kernel of the vendor route, for a prefix that fits one tile.

One pass over the queries adds the prefix's share to the vendor's gradient of them, and sums the prefix's own gradients.
"""

import triton
import triton.language as tl

from peft_kernels.backends.wgmma_triton import wait_for
from peft_kernels.ops.prefix_attention.triton_scores import Heads, load_rows, rows_of, store_rows


@triton.jit(do_not_specialize=["H", "Sq", "L", "shares", "slots"])
def attention_merge_grad(
    q: Heads, prefix_k: Heads, prefix_v: Heads, out: Heads, d_out: Heads, d_q: Heads, p_lse: tl.tensor,
    d_prefix_k: Heads, d_prefix_v: Heads, H: tl.tensor, Sq: tl.tensor, L: tl.tensor, shares: tl.tensor,
    slots: tl.tensor, scale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes every `slots`-th tile of one head's queries, in the `shares` sequences that have one prefix."""
    head, part = tl.program_id(0) % H, tl.program_id(0) // H
    own, tiles = part // slots, tl.cdiv(Sq, S.BQ)
    b_k = load_rows(rows_of(prefix_k, own, head // S.GROUP, 0, L, S), 0, S.BL, S, False)
    b_v = load_rows(rows_of(prefix_v, own, head // S.GROUP, 0, L, S), 0, S.BL, S, False)
    b_dk, b_dv = tl.full([S.BL, S.BD], 0, tl.float32), tl.full([S.BL, S.BD], 0, tl.float32)
    for tile in range(part % slots, shares * tiles, slots):
        batch, first = own + tile // tiles, tile % tiles * S.BQ
        o_row = first + tl.arange(0, S.BQ)
        b_q = load_rows(rows_of(q, batch, head, 0, Sq, S), first, S.BQ, S, False)
        b_do = load_rows(rows_of(d_out, batch, head, 0, Sq, S), first, S.BQ, S, False)
        b_out = load_rows(rows_of(out, batch, head, 0, Sq, S), first, S.BQ, S, False)
        b_lse = tl.load(p_lse + (batch * H + head).to(tl.int64) * Sq + o_row, mask=o_row < Sq, other=float("inf"))
        b_s = tl.dot(b_q, tl.trans(b_k), input_precision=S.PRECISION) * (scale * 1.4426950408889634)
        b_p = tl.where(tl.arange(0, S.BL)[None, :] < L, tl.exp2(b_s - b_lse[:, None]), 0.0)
        b_delta = tl.sum(b_do.to(tl.float32) * b_out.to(tl.float32), 1, keep_dims=True)
        b_ds = (b_p * (tl.dot(b_do, tl.trans(b_v), input_precision=S.PRECISION) - b_delta)).to(b_q.dtype)
        b_dk = wait_for(tl.dot(tl.trans(b_ds), b_q, b_dk, input_precision=S.PRECISION))
        b_dv = wait_for(tl.dot(tl.trans(b_p.to(b_do.dtype)), b_do, b_dv, input_precision=S.PRECISION))
        grads = rows_of(d_q, batch, head, 0, Sq, S)
        b_dq = load_rows(grads, first, S.BQ, S, False) + scale * tl.dot(b_ds, b_k, input_precision=S.PRECISION)
        store_rows(grads, first, b_dq, S.BQ, S)
    store_rows(rows_of(d_prefix_k, part, head, 0, L, S), 0, b_dk * scale, S.BL, S)
    store_rows(rows_of(d_prefix_v, part, head, 0, L, S), 0, b_dv, S.BL, S)
