"""The second route: PyTorch's fused attention over the real keys, and our kernels for the prefix and the gate.

In backward the vendor's kernel gets the merged output and lse. Its gradients of the keys and the values, and its share
of the queries', are then exact, and our kernels add the prefix's. Autograd through lse would be wrong, since the
vendor's kernels drop that gradient.
"""

import math
from types import ModuleType

import torch
from torch import Tensor

from peft_kernels.ops.prefix_attention import shared_keys, varlen
from peft_kernels.ops.prefix_attention.call import Call, Upstream, aligned

DEFAULTS = {"cuda": "vendor"}  # by device type: published figures put it ahead of Triton at long lengths
_aten = torch.ops.aten


def obstacle(call: Call, gated: bool, return_gate: bool) -> str | None:
    """Why the route does not apply, or None."""
    q, keys = call.q, call.k.shape[2]
    if call.dropout or return_gate or not gated:
        return "the vendor's kernel has neither our dropout, nor the gate as a result, nor the ungated form"
    if call.cu_seqlens is not None:
        if call.cu_seqlens is not call.cu_seqlens_k or call.prefix_k.shape[0] != 1:
            return "on the vendor route, packed sequences share their prefix, and their queries and keys the offsets"
        if call.shared_lengths is not None and call.window:
            return "the vendor's kernel takes no window over shared keys"
        if (reason := varlen.obstacle(call)) or not call.prefix_k.shape[2]:
            return reason
    elif call.mask is not None or call.bias is not None or call.window or call.softcap:
        return "the vendor's kernel takes no mask, bias, window or soft cap"
    if keys == 0 or call.scale <= 0 or (call.causal and q.shape[2] != 1 and q.shape[2] != keys):
        return "the vendor's kernel needs keys, a positive scale, and under causality as many queries or one"
    if q.is_cuda and (q.itemsize != 2 or q.shape[3] % 8 or q.shape[3] > 128 or torch.version.hip is not None):
        return "on a GPU it is for NVIDIA's, in half precision, with a head size up to 128 that is a multiple of 8"
    return None


def key(q: Tensor, causal: bool) -> str:
    """Of the calls that one timing stands for."""
    size = 64 if q.shape[3] <= 64 else 128 if q.shape[3] <= 128 else 256
    length = "few" if q.shape[2] <= 16 else "up to 1024" if q.shape[2] <= 1024 else "many"
    return f"prefix_attention, {q.dtype}, head size up to {size}, {length} queries" + (", causal" if causal else "")


def over_keys(call: Call) -> tuple[Tensor, Tensor]:
    """The output, and the natural logarithm of each query's sum."""
    flash = (
        _aten._scaled_dot_product_flash_attention_for_cpu
        if call.q.is_cpu
        else _aten._scaled_dot_product_flash_attention
    )
    return flash(*map(aligned, call[:3]), 0.0, call.causal and call.q.shape[2] > 1, scale=call.scale)[:2]


def grads_over_keys(call: Call, upstream: Upstream) -> tuple[Tensor, Tensor, Tensor]:
    tensors = (*map(aligned, (upstream.d_out, *call[:3], upstream.out)), upstream.lse * math.log(2))
    causal = call.causal and call.q.shape[2] > 1
    if call.q.is_cpu:
        return _aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, scale=call.scale)
    unused = call.q.new_empty(2, dtype=torch.uint64)  # the state of a dropout that is off
    sizes = None, None, call.q.shape[2], call.k.shape[2]
    return _aten._scaled_dot_product_flash_attention_backward(
        *tensors, *sizes, 0.0, causal, unused, unused[0], scale=call.scale
    )


def laid_out(found: Tensor, like: Tensor) -> Tensor:
    """The vendor's tensor itself, where it has the strides that the op promises."""
    if found.stride() == like.stride():
        return found
    if all(n == 1 or a == b for n, a, b in zip(like.shape, found.stride(), like.stride(), strict=True)):
        return found.as_strided(like.shape, like.stride())
    return like.copy_(found)


def _unpacked(call: Call) -> Call:
    """Every query sees the whole of a shared prefix, so to the prefix packed sequences are one."""
    return call if call.cu_seqlens is None else call._replace(cu_seqlens=None, cu_seqlens_k=None, shared_lengths=None)


def _of_packed(call: Call) -> ModuleType:
    return varlen if call.shared_lengths is None else shared_keys


def forward(kernels: ModuleType, call: Call, like: Tensor, longest: int = 0) -> tuple[Tensor, Tensor]:
    out, lse = over_keys(call) if call.cu_seqlens is None else _of_packed(call).over_keys(call, longest)
    out, lse = laid_out(out, like), (lse * math.log2(math.e)).contiguous()
    if call.prefix_k.shape[2]:
        kernels.merge(_unpacked(call), out, lse)
    return out, lse


def backward(
    kernels: ModuleType, call: Call, upstream: Upstream, grads: list[Tensor | None], longest: int = 0
) -> list[Tensor | None]:
    d_q, d_k, d_v, d_prefix_k, d_prefix_v, _ = grads
    own, length = (d_q, d_k, d_v), call.prefix_k.shape[2]
    theirs: tuple[Tensor | None, ...] = own
    if any(grad is not None for grad in own):
        if call.cu_seqlens is None:
            theirs = grads_over_keys(call, upstream)
        else:
            theirs = _of_packed(call).grads_over_keys(call, upstream, longest)
    call = _unpacked(call)
    d_q, d_k, d_v = (
        like if like is None or grad is None else laid_out(grad, like) for grad, like in zip(theirs, own, strict=True)
    )
    if d_q is not None and length and hasattr(kernels, "merge_grad"):
        kernels.merge_grad(call, upstream, d_q, d_prefix_k, d_prefix_v)
    elif length and any(grad is not None for grad in (d_q, d_prefix_k, d_prefix_v)):
        share = None if d_q is None else torch.empty_like(d_q)
        kernels.backward(call.prefix_only(), upstream, share, None, None, d_prefix_k, d_prefix_v, None, partial=True)
        d_q = None if d_q is None or share is None else d_q.add_(share)
    return [d_q, d_k, d_v, d_prefix_k, d_prefix_v, None]
