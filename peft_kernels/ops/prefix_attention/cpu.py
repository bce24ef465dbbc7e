"""Launching the C++ attention kernels."""

import math

import torch
from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.packing import check_values
from peft_kernels.ops.prefix_attention.call import Call, Upstream

TASKS_PER_THREAD = 16  # enough to even out the threads, few enough that a task packs the prefix for many rows
MIN_SPLIT_QUERIES = 48


def _share_out(call: Call, tasks_per_thread: int = TASKS_PER_THREAD) -> tuple[int, int]:
    """`chunks` and `splits`, as csrc/cpu/api.h describes them."""
    threads, kv_heads = torch.get_num_threads(), call.k.shape[1]
    chunks = min(call.sequences, -(-tasks_per_thread * threads // kv_heads))
    queries = call.q.shape[2] * call.q.shape[1] // kv_heads // (1 if call.cu_seqlens is None else call.sequences)
    starved = threads > 1 and chunks * kv_heads < 2 * threads and chunks * kv_heads % threads
    return chunks, max(min(2 * threads // (chunks * kv_heads), queries // MIN_SPLIT_QUERIES), 1) if starved else 1


def _run(
    kernel: str, call: Call, shares: tuple[int, int], out: Tensor, lse: Tensor, gate: Tensor | None,
    *rest: tuple[object, ...],
) -> None:  # fmt: skip
    (_, heads, queries, size), (_, kv_heads, keys, _) = call.q.shape, call.k.shape
    if call.cu_seqlens is not None and call.cu_seqlens_k is not None:  # a compiled graph has not checked them
        check_values("cu_seqlens", call.cu_seqlens, queries)
        check_values("cu_seqlens_k", call.cu_seqlens_k, keys)
    terms = [None if t is None else t.expand(-1, -1, -1, keys) for t in (call.mask, call.bias)]
    tensors = [None if t is None else native.unit_stride(t) for t in (*call[:5], *terms)]
    out = native.unit_stride(out)
    arguments = (
        *map(native.view, tensors), native.address(call.cu_seqlens), native.address(call.cu_seqlens_k),
        call.sequences, heads, kv_heads, queries, keys, call.prefix_k.shape[2], size,
        *call.reach, call.scale, call.softcap, native.dropout(call.seed, call.dropout),
        *shares, native.view(out), native.address(lse), native.address(gate),
    )  # fmt: skip
    native.run(kernel, arguments, *rest)


def forward(call: Call, out: Tensor, lse: Tensor, gate: Tensor | None) -> None:
    native.expect_writes(out)
    _run("attention_forward", call, _share_out(call), out, lse, gate)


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
    """Where tasks would add to one gradient, each gets a float32 part, and the parts are summed in order."""
    chunks, splits = _share_out(call, TASKS_PER_THREAD if d_bias is None else 1)  # a part of d_bias is large
    lse = upstream.lse
    if call.prefix_k.shape[0] > 1 or (d_bias is not None and d_bias.shape[0] > 1):
        chunks = call.sequences

    bias_parts = None
    if d_bias is not None:
        splits = splits if d_bias.shape[2] > 1 else 1
        slots = chunks if call.cu_seqlens is None else 1  # packed sequences own different keys
        bias_parts = lse.new_zeros(slots, call.q.shape[1], d_bias.shape[2], call.k.shape[2])
    key_parts = [
        g if g is None or splits == 1 else lse.new_empty(splits * g.shape[0], *g.shape[1:]) for g in (d_k, d_v)
    ]
    prefix_parts = [
        None if g is None else lse.new_empty(chunks * splits, *g.shape[1:]) for g in (d_prefix_k, d_prefix_v)
    ]

    d_out = native.unit_stride(upstream.d_out)
    native.expect_writes(d_q, *key_parts)
    targets = map(native.view, (d_q, *key_parts, *prefix_parts, bias_parts))
    grads = (native.view(d_out), native.address(upstream.d_gate), *targets, partial)
    _run("attention_backward", call, (chunks, splits), upstream.out, lse, upstream.gate, grads)

    for grad, parts in zip((d_k, d_v), key_parts, strict=True):
        if grad is not None and parts is not None and parts is not grad:
            grad.copy_(parts.view(splits, *grad.shape).sum(0))
    for grad, parts in zip((d_prefix_k, d_prefix_v), prefix_parts, strict=True):
        if grad is not None and parts is not None:
            grad.copy_(parts.view(grad.shape[0], -1, *grad.shape[1:]).sum(1))
    if d_bias is not None and bias_parts is not None:
        d_bias.copy_(bias_parts.sum_to_size(d_bias.shape))
