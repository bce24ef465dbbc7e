"""The op as `torch.library` sees it: forward, backward and their fakes, over any kernel backend.

A backend computes one softmax over prefix and keys. The ungated form is two such calls, one a side.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops.prefix_attention import vendor
from peft_kernels.ops.prefix_attention.call import Call, Upstream, Wanted, empty_heads
from peft_kernels.ops.registration import launcher, register, spread

VENDOR = " with the vendor"  # ends the backend's name on that route
_TENSORS = Call._fields.index("causal")  # a call's tensors come first
_DIFFERENTIABLE = [Call._fields.index(name) for name in Wanted._fields]


def _empty_outputs(q: Tensor, with_gate: bool) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=torch.float32)
    return empty_heads(q), lse, lse.new_empty(lse.shape if with_gate else 0)


def _empty_grads(call: Call, wanted: Sequence[bool]) -> list[Tensor | None]:
    """In the order of `Wanted`."""
    of_heads = [empty_heads(like) if want else None for like, want in zip(call[:3], wanted, strict=False)]
    rest = zip((call.prefix_k, call.prefix_v, call.bias), wanted[3:], strict=True)
    return of_heads + [like.new_empty(like.shape) if want and like is not None else None for like, want in rest]


def _attend(kernels: ModuleType, call: Call, with_gate: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, gate = _empty_outputs(call.q, with_gate)
    if out.numel():
        kernels.forward(call, out, lse, gate if with_gate else None)
    return out, lse, gate


def _gate(prefix_lse: Tensor, keys_lse: Tensor) -> Tensor:
    gate = torch.sigmoid((prefix_lse - keys_lse) * math.log(2))
    return gate.masked_fill_(keys_lse == math.inf, 1).masked_fill_(prefix_lse == math.inf, 0)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor, prefix_v: Tensor, mask: Tensor | None, bias: Tensor | None,
    cu_seqlens: Tensor | None, cu_seqlens_k: Tensor | None, shared_lengths: Tensor | None, seed: Tensor | None,
    causal: bool, window: int, scale: float, softcap: float, dropout: float,
    gated: bool, with_gate: bool, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns out, lse and the gate (empty unless asked for)."""
    call = Call(
        q, k, v, prefix_k, prefix_v, mask, bias, cu_seqlens, cu_seqlens_k, shared_lengths, seed,
        causal, window, scale, softcap, dropout,
    )  # fmt: skip
    kernels = launcher("prefix_attention", backend.removesuffix(VENDOR))
    if backend.endswith(VENDOR) and q.numel():
        like, _, no_gate = _empty_outputs(q, False)
        return *vendor.forward(kernels, call, like), no_gate
    if gated:
        return _attend(kernels, call, with_gate)
    out, lse, no_gate = _attend(kernels, call.keys_only())
    prefix_out, prefix_lse, _ = _attend(kernels, call.prefix_only())
    return out.add_(prefix_out), lse, _gate(prefix_lse, lse) if with_gate else no_gate


def _ungated_backward(kernels: ModuleType, call: Call, upstream: Upstream, grads: list[Tensor | None]) -> None:
    """Each side needs its own output. Taking one from the rounded sum would lose it, so both are recomputed."""
    d_q, d_k, d_v, d_prefix_k, d_prefix_v, d_bias = grads
    d_q_prefix = None if d_q is None else torch.empty_like(d_q)
    gate, d_gate = upstream.gate, upstream.d_gate
    sides = (
        (call.keys_only(), [d_q, d_k, d_v, None, None, d_bias]),
        (call.prefix_only(), [d_q_prefix, None, None, d_prefix_k, d_prefix_v, None]),
    )
    for on_prefix, (side, side_grads) in enumerate(sides):
        if any(grad is not None for grad in side_grads):
            out, lse, _ = _attend(kernels, side)
            # λ = sigmoid(lse_prefix - lse_keys) moves delta by ± d_gate λ (1 - λ); see `Upstream`.
            share = None if d_gate is None or gate is None else d_gate * (gate if on_prefix else 1 - gate)
            kernels.backward(side, Upstream(upstream.d_out, out, lse, gate, share), *side_grads)
    if d_q is not None and d_q_prefix is not None:
        d_q.add_(d_q_prefix)


def gradients(
    call: Call, upstream: Upstream, gated: bool, wanted: Sequence[bool], backend: str, longest: int = 0
) -> list[Tensor | None]:
    """In the order of `Wanted`."""
    grads = _empty_grads(call, wanted)
    if call.q.numel() == 0:
        return [None if grad is None else grad.zero_() for grad in grads]
    kernels = launcher("prefix_attention", backend.removesuffix(VENDOR))
    with_elements = [grad if grad is not None and grad.numel() else None for grad in grads]
    if backend.endswith(VENDOR):
        found = vendor.backward(kernels, call, upstream, with_elements, longest)
        return [empty if grad is None else grad for grad, empty in zip(found, grads, strict=True)]
    if gated:
        kernels.backward(call, upstream, *with_elements)
    else:
        _ungated_backward(kernels, call, upstream, with_elements)
    return grads


def _backward(
    d_out: Tensor, out: Tensor, lse: Tensor, gate: Tensor | None, d_gate: Tensor | None,
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor, prefix_v: Tensor, mask: Tensor | None, bias: Tensor | None,
    cu_seqlens: Tensor | None, cu_seqlens_k: Tensor | None, shared_lengths: Tensor | None, seed: Tensor | None,
    causal: bool, window: int, scale: float, softcap: float, dropout: float,
    gated: bool, wanted: Sequence[bool], backend: str,
) -> list[Tensor]:  # fmt: skip
    """Returns the gradients that are wanted, in the order of `Wanted`."""
    call = Call(
        q, k, v, prefix_k, prefix_v, mask, bias, cu_seqlens, cu_seqlens_k, shared_lengths, seed,
        causal, window, scale, softcap, dropout,
    )  # fmt: skip
    upstream = Upstream(d_out, out, lse, gate, None if d_gate is None else d_gate.contiguous())
    return [grad for grad in gradients(call, upstream, gated, wanted, backend) if grad is not None]


def _forward_fake(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, *_, with_gate, _backend = args
    return _empty_outputs(q, with_gate)


def _backward_fake(*args: Any) -> list[Tensor]:
    *call, _gated, wanted, _backend = args[len(Upstream._fields) :]
    return [grad for grad in _empty_grads(Call(*call), wanted) if grad is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *ctx.options, _with_gate, ctx.backend = inputs[_TENSORS:]
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, _d_lse: None, d_gate: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, gate, *tensors = ctx.saved_tensors
    if d_gate is None or gate.numel() == 0:
        gate = d_gate = None
    if d_out is None:  # only the gate was used
        d_out = torch.zeros_like(out)
    wanted = [ctx.needs_input_grad[i] for i in _DIFFERENTIABLE]
    grads = backward(d_out, out, lse, gate, d_gate, *tensors, *ctx.options, wanted, ctx.backend)
    return tuple(spread(ctx.needs_input_grad, grads))


forward = register("prefix_attention", _forward, _forward_fake, _save, _differentiate)
backward = register("prefix_attention_backward", _backward, _backward_fake)
