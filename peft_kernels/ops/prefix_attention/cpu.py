"""Launching the C++ attention kernels."""

import functools
import math

import torch
from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.prefix_attention.call import Call, Upstream

TASKS_PER_THREAD = 16  # enough to even out the threads, few enough that a task packs the prefix for many rows
MIN_SPLIT_QUERIES = 48


@functools.lru_cache(maxsize=1024)
def _share_out(threads: int, tasks_per_thread: int, sequences: int, kv_heads: int, queries: int) -> tuple[int, int]:
    """`chunks` and `splits`, as csrc/cpu/api.h describes them. `queries` counts those of all sequences and heads."""
    chunks = min(sequences, -(-tasks_per_thread * threads // kv_heads))
    starved = threads > 1 and chunks * kv_heads < 2 * threads and chunks * kv_heads % threads
    most = queries // (sequences * kv_heads * MIN_SPLIT_QUERIES)
    return chunks, max(min(2 * threads // (chunks * kv_heads), most), 1) if starved else 1


@functools.lru_cache(maxsize=1024)
def _share_out_with_shared_keys(threads: int, sequences: int, kv_heads: int, queries: int) -> tuple[int, int]:
    """Few tasks, since each sums into a gradient of all keys. Splits come first: one sequence holds the prompt."""
    wanted = -(-2 * threads // kv_heads) if threads > 1 else 1
    splits = max(min(wanted, queries // (sequences * kv_heads * MIN_SPLIT_QUERIES)), 1)
    return min(sequences, -(-wanted // splits)), splits


def _shares(call: Call, tasks_per_thread: int = TASKS_PER_THREAD) -> tuple[int, int, int]:
    """The sequences, `chunks` and `splits`."""
    (batch, heads, queries, _), sequences = call.q.shape, call.sequences
    threads, sizes = torch.get_num_threads(), (sequences, call.k.shape[1], batch * heads * queries)
    if call.shared_lengths is not None:
        return sequences, *_share_out_with_shared_keys(threads, *sizes)
    return sequences, *_share_out(threads, tasks_per_thread, *sizes)


def _over_keys(term: Tensor | None, k: Tensor) -> Tensor | None:
    return term if term is None or term.shape[3] != 1 else term.expand(-1, -1, -1, k.shape[2])


def _fields(
    call: Call, shares: tuple[int, int, int], out: Tensor, lse: Tensor, gate: Tensor | None
) -> tuple[object, ...]:
    return (
        call.q, call.k, call.v, call.prefix_k, call.prefix_v, _over_keys(call.mask, call.k),
        _over_keys(call.bias, call.k), call.cu_seqlens, call.cu_seqlens_k, call.shared_lengths, shares[0], *call.reach,
        call.scale, call.softcap, (call.seed, call.dropout), shares[1], shares[2], out, lse, gate,
    )  # fmt: skip


def forward(call: Call, out: Tensor, lse: Tensor, gate: Tensor | None) -> None:
    native.run("attention_forward", _fields(call, _shares(call), out, lse, gate))


def merge(call: Call, out: Tensor, lse: Tensor) -> None:
    """Takes the result over the real keys on to the prefix, in place."""
    prefix_out, prefix_lse = torch.empty_like(out), torch.empty_like(lse)
    forward(call.prefix_only(), prefix_out, prefix_lse, None)
    gate = torch.sigmoid((prefix_lse - lse) * math.log(2))[..., None]
    out.copy_(torch.lerp(out.float(), prefix_out.float(), gate))
    torch.logaddexp2(lse, prefix_lse, out=lse)


def backward(
    call: Call, upstream: Upstream, d_q: Tensor | None, d_k: Tensor | None, d_v: Tensor | None,
    d_prefix_k: Tensor | None, d_prefix_v: Tensor | None, d_bias: Tensor | None, partial: bool = False,
) -> None:  # fmt: skip
    """Each chunk gets a float32 part of `d_bias`, and the parts are summed in order."""
    sequences, chunks, splits = _shares(call, TASKS_PER_THREAD if d_bias is None else 1)  # such a part is large
    if call.prefix_k.shape[0] > 1 or (d_bias is not None and d_bias.shape[0] > 1):
        chunks = sequences
    bias_parts = None
    if d_bias is not None:
        splits = splits if d_bias.shape[2] > 1 else 1
        slots = chunks if call.cu_seqlens is None else 1  # packed sequences own different keys
        bias_parts = upstream.lse.new_zeros(slots, call.q.shape[1], d_bias.shape[2], call.k.shape[2])
    fields = _fields(call, (sequences, chunks, splits), upstream.out, upstream.lse, upstream.gate)
    grads = upstream.d_out, upstream.d_gate, d_q, d_k, d_v, d_prefix_k, d_prefix_v, bias_parts, partial
    native.run("attention_backward", fields, grads)
    if d_bias is not None and bias_parts is not None:
        d_bias.copy_(bias_parts.sum_to_size(d_bias.shape))
