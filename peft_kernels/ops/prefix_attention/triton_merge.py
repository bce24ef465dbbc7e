"""The Triton kernel of the vendor route: it takes a finished softmax on, over the prefix."""

import triton
import triton.language as tl

from peft_kernels.ops.prefix_attention.triton_scores import Heads, load_rows, rows_of, store_rows


@triton.jit(do_not_specialize=["H", "Sq", "L"])
def attention_merge(
    q: Heads, prefix_k: Heads, prefix_v: Heads, out: Heads, p_lse: tl.tensor,
    H: tl.tensor, Sq: tl.tensor, L: tl.tensor, scale: tl.tensor, S: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(Sq, S.BQ)
    first, head, batch = tl.program_id(0) % tiles * S.BQ, tl.program_id(0) // tiles % H, tl.program_id(0) // tiles // H
    o_row = first + tl.arange(0, S.BQ)
    p_own = p_lse + (batch * H + head).to(tl.int64) * Sq + o_row
    results = rows_of(out, batch, head, 0, Sq, S)
    b_q = load_rows(rows_of(q, batch, head, 0, Sq, S), first, S.BQ, S, False)
    b_acc = load_rows(results, first, S.BQ, S, False).to(tl.float32)
    b_max = tl.load(p_own, mask=o_row < Sq, other=0.0)
    b_sum = tl.full([S.BQ], 1, tl.float32)  # the real keys weigh 1 at their own lse
    keys, values = (
        rows_of(prefix_k, batch, head // S.GROUP, 0, L, S),
        rows_of(prefix_v, batch, head // S.GROUP, 0, L, S),
    )
    for start in range(0, L if S.LONG_PREFIX else 1, S.BL):
        b_s = tl.dot(b_q, tl.trans(load_rows(keys, start, S.BL, S, False)), input_precision=S.PRECISION)
        b_s = tl.where((start + tl.arange(0, S.BL))[None, :] < L, b_s * (scale * 1.4426950408889634), -float("inf"))
        b_new_max = tl.maximum(b_max, tl.max(b_s, 1))
        b_p, b_decay = tl.exp2(b_s - b_new_max[:, None]), tl.exp2(b_max - b_new_max)
        b_v = load_rows(values, start, S.BL, S, False)
        b_acc = tl.dot(b_p.to(b_v.dtype), b_v, b_acc * b_decay[:, None], input_precision=S.PRECISION)
        b_max, b_sum = b_new_max, b_sum * b_decay + tl.sum(b_p, 1)
    store_rows(results, first, b_acc / b_sum[:, None], S.BQ, S)
    tl.debug_barrier()  # other threads hold copies of the lse that one overwrites
    tl.store(p_own, b_max + tl.log2(b_sum), mask=o_row < Sq)
