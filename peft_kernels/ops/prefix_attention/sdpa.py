"""Prefix attention by concatenation and SDPA, which `auto` falls back to where no kernel can run.

The reference holds a score for every pair of tokens and every head, even between packed sequences. This holds a mask at
most. Its dropout is SDPA's own.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.ops.prefix_attention import reference
from peft_kernels.ops.prefix_attention.call import HIDDEN, Call


def _mask(call: Call) -> Tensor | None:
    """Over the real keys: -inf on those that are hidden, and else what is added to the scores."""
    (queries, keys), terms = (call.q.shape[2], call.k.shape[2]), [t for t in (call.mask, call.bias) if t is not None]
    if not keys or not (terms or call.causal or call.window):
        return None
    mask = call.q.new_zeros(1, 1, 1, keys)
    if call.causal or call.window:
        behind, ahead = call.reach
        band = mask.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries + ahead).triu(keys - queries - behind)
        mask = torch.where(band, mask, -math.inf)
    for term in terms:
        is_flag = term.dtype == torch.bool
        mask = torch.where(~term if is_flag else term <= HIDDEN, -math.inf, mask if is_flag else mask + term)
    return mask.to(call.q.dtype)


def _attend(call: Call) -> Tensor:
    """One softmax over prefix and keys. Heads are repeated, since only flash attention takes GQA."""
    q, length = call.q, call.prefix_k.shape[2]
    if not length + call.k.shape[2]:
        return torch.zeros_like(q)
    k, v = (
        torch.cat([prefix.expand(len(q), -1, -1, -1), own], dim=2).repeat_interleave(q.shape[1] // own.shape[1], dim=1)
        for prefix, own in ((call.prefix_k, call.k), (call.prefix_v, call.v))
    )
    q, scale = (q, call.scale) if call.scale > 0 else (q * call.scale, 1.0)  # SDPA takes the scale's root
    if call.bias is not None and call.bias.requires_grad and not q.requires_grad:
        q = q.detach().requires_grad_()  # a GPU's SDPA keeps what backward needs only where q, k or v takes a gradient
    if call.causal and call.mask is None and call.bias is None and not call.window and q.shape[2] == call.k.shape[2]:
        q = F.pad(q, (0, 0, length, 0))  # dummy queries put the diagonal in place, so that no mask is needed
        return F.scaled_dot_product_attention(q, k, v, None, call.dropout, True, scale=scale)[:, :, length:]
    if (mask := _mask(call)) is None or length:
        mask = None if mask is None else F.pad(mask, (length, 0))
        return F.scaled_dot_product_attention(q, k, v, mask, call.dropout, scale=scale)
    blind = mask.isneginf().all(-1, keepdim=True)  # SDPA's backends differ in what such a query gets
    out = F.scaled_dot_product_attention(q, k, v, mask.masked_fill(blind, 0), call.dropout, scale=scale)
    return out.masked_fill(blind, 0)


def _of_rows(call: Call, gated: bool, with_gate: bool) -> tuple[Tensor, Tensor | None]:
    if call.softcap or not call.q.numel() or not call.k.numel():  # SDPA has no soft cap
        return reference.prefix_attention(call, gated)
    out = _attend(call) if gated else _attend(call.keys_only()) + _attend(call.prefix_only())
    if not with_gate:
        return out, None
    on_prefix = call._replace(v=torch.zeros_like(call.v), prefix_v=torch.ones_like(call.prefix_v), dropout=0.0)
    return out, _attend(on_prefix)[..., 0]


def _columns(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's tokens in a row of its own, [N, longest], and which are real. Rows end together, so that the last
    query stays aligned with the last key."""
    index = offsets[1:, None] + torch.arange(-int(offsets.diff().max()), 0, device=offsets.device)
    return index.clamp(min=0), index >= offsets[:-1, None]


def _columns_of_keys(call: Call, offsets: Tensor) -> tuple[Tensor, Tensor]:
    if call.shared_lengths is None:
        return _columns(offsets)
    every_key = torch.arange(call.k.shape[2], device=offsets.device)
    real, index = reference.keys_of_sequences(offsets, call.shared_lengths, every_key)[0].byte().sort(stable=True)
    first = len(every_key) - int((call.shared_lengths + offsets.diff()).max())
    return index[:, first:], real[:, first:].bool()


def _term_of_rows(term: Tensor | None, call: Call, queries: Tensor, keys: Tensor) -> Tensor | None:
    if term is None:
        return None
    whole = term[0].expand(-1, call.q.shape[2], call.k.shape[2])
    return whole[:, queries[:, :, None], keys[:, None, :]].transpose(0, 1)


def prefix_attention(call: Call, gated: bool, with_gate: bool) -> tuple[Tensor, Tensor | None]:
    if call.cu_seqlens is None or call.cu_seqlens_k is None:
        return _of_rows(call, gated, with_gate)
    (queries, real_queries), (keys, real_keys) = _columns(call.cu_seqlens), _columns_of_keys(call, call.cu_seqlens_k)
    q, k, v = (t[0][:, index].transpose(0, 1) for t, index in zip(call[:3], (queries, keys, keys), strict=True))
    mask, bias = (_term_of_rows(term, call, queries, keys) for term in (call.mask, call.bias))
    real_keys = real_keys[:, None, None]
    if mask is None or mask.dtype == torch.bool:
        mask = real_keys if mask is None else mask & real_keys
    else:
        mask = torch.where(real_keys, mask, -math.inf)
    rows = call._replace(q=q, k=k, v=v, mask=mask, bias=bias, cu_seqlens=None, cu_seqlens_k=None, shared_lengths=None)
    out, gate = (
        None if t is None else t.transpose(0, 1)[:, real_queries][None] for t in _of_rows(rows, gated, with_gate)
    )
    assert out is not None
    return out, gate
