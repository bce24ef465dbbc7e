"""Prefix attention in plain PyTorch: the formula, and nothing else."""

import math

import torch
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.prefix_attention.call import HIDDEN, Call


def _sequence_of(cu_seqlens: Tensor, position: Tensor) -> Tensor:
    return (position[:, None] >= cu_seqlens[None, 1:-1]).sum(-1)


def keys_of_sequences(offsets: Tensor, shared: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
    """Which keys each sequence has, as bool [N, Sk]; and how many come before each key in a sequence that has it."""
    holder, n = _sequence_of(offsets, j), torch.arange(shared.shape[0], device=j.device)
    place = j - offsets[holder] + shared[holder]
    handed_on = torch.where(n[:, None] > n, shared[:, None], j.shape[0]).cummin(0).values  # to n, from an earlier one
    return (n[:, None] >= holder) & (place < handed_on[:, holder]), place


def _visible(call: Call, i: Tensor, j: Tensor) -> Tensor:
    """Which keys `j` the queries `i` see, by position and mask: broadcasts to [B, H, Sq, Sk]."""
    if call.cu_seqlens is None or call.cu_seqlens_k is None:
        distance = (i + j.shape[0] - i.shape[0])[:, None] - j  # 0 between the last query and the last key
        visible = torch.ones_like(distance, dtype=torch.bool)
    elif call.shared_lengths is not None:
        sequence = _sequence_of(call.cu_seqlens, i)
        has, place = keys_of_sequences(call.cu_seqlens_k, call.shared_lengths, j)
        own_place = i + (call.shared_lengths + call.cu_seqlens_k.diff() - call.cu_seqlens[1:])[sequence]
        distance, visible = own_place[:, None] - place, has[sequence]
    else:
        sequence = _sequence_of(call.cu_seqlens, i)
        distance = (i + (call.cu_seqlens_k - call.cu_seqlens)[sequence + 1])[:, None] - j
        visible = sequence[:, None] == _sequence_of(call.cu_seqlens_k, j)
    if call.causal:
        visible = visible & (distance >= 0)
    if call.window:
        visible = visible & (distance.abs() < call.window)
    for term in (call.mask, call.bias):
        if term is not None:
            visible = visible & (term if term.dtype == torch.bool else ~(term <= HIDDEN))
    return visible


def _softmax(scores: Tensor) -> Tensor:
    """A row with nothing to see gets zeros."""
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def prefix_attention(call: Call, gated: bool) -> tuple[Tensor, Tensor]:
    q = call.q
    batch, heads, queries, _ = q.shape
    k, v, prefix_k, prefix_v = (t.repeat_interleave(heads // call.k.shape[1], dim=1) for t in call[1:5])
    length = prefix_k.shape[2]
    i, j = torch.arange(queries, device=q.device), torch.arange(k.shape[2], device=q.device)

    if call.cu_seqlens is not None and prefix_k.shape[0] != 1:  # each packed sequence has its own prefix
        own = _sequence_of(call.cu_seqlens, i)
        prefix_k, prefix_v, prefix_axes = prefix_k[own], prefix_v[own], "ihld"
    else:
        prefix_k, prefix_v = prefix_k.expand(batch, -1, -1, -1), prefix_v.expand(batch, -1, -1, -1)
        prefix_axes = "bhld"

    scores = torch.cat([torch.einsum(f"bhid,{prefix_axes}->bhil", q, prefix_k), q @ k.transpose(-1, -2)], dim=-1)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32)) * call.scale
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    on_prefix, on_keys = scores[..., :length], scores[..., length:]
    for term in (call.mask, call.bias):
        if term is not None and term.dtype != torch.bool:
            on_keys = on_keys + term
    on_keys = on_keys.masked_fill(~_visible(call, i, j), -math.inf)

    weights = _softmax(torch.cat([on_prefix, on_keys], dim=-1))
    gate = weights[..., :length].sum(-1)
    if not gated:
        weights = torch.cat([_softmax(on_prefix), _softmax(on_keys)], dim=-1)
    if call.seed is not None:
        stream = torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1)
        column = torch.cat([rng.PREFIX_COLUMN + torch.arange(length, device=q.device), j])
        weights = weights * rng.keep_mask(call.seed, call.dropout, stream, i[:, None], column) / (1 - call.dropout)

    weights = weights.to(q.dtype)
    out = torch.einsum(f"bhil,{prefix_axes}->bhid", weights[..., :length], prefix_v) + weights[..., length:] @ v
    return out, gate
