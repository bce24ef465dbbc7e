"""From a layer's input to q, k and v: the norm, the three projections with their LoRAs, and RoPE."""

import itertools
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import recipes
from peft_kernels.ops.blocks import node
from peft_kernels.ops.blocks.plan import BeforeAttention, Seeds, Weights
from peft_kernels.ops.blocks.steps import Maybe, Steps
from peft_kernels.ops.registration import direct

Rotation = tuple[Tensor, Tensor] | None  # cos and sin, [1 or batch, length, head size]


def forward(
    plan: BeforeAttention, _: None, steps: Steps, seeds: Seeds, x: Tensor, normed: Maybe, cos: Any, sin: Any
) -> list[Tensor]:
    batch, length, width = x.shape
    if normed is None:
        normed = node.as_rows(x, width) if plan.norm is None else steps.norm(plan.norm, node.as_rows(x, width))
    q, k, v = steps.linears(plan.qkv, node.cast(normed, plan.dtype), seeds)
    if plan.rotary is not None:
        q, k = steps.rope(plan.rotary, plan.head_size, q, k, *(node.as_rows(t, plan.head_size) for t in (cos, sin)))
    size, heads = plan.head_size, []
    for linear, rows in zip(plan.qkv.members, (q, k, v), strict=True):
        width = linear.out
        heads.append(rows.as_strided((batch, width // size, length, size), (length * width, size, width, 1)))
    return heads


class BeforeAttentionNode(torch.autograd.Function):
    """It hands x on as a fourth result, so that the residual's gradient comes here and needs no sum of its own."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        plan, backend, weights, seeds, places, normed, cos, sin = call
        q, k, v, *saved = node.forward(forward, plan, None, backend, weights, seeds, True, x, normed, cos, sin)
        node.remember(ctx, plan, backend, weights, places, x.shape)
        recipes.save(ctx, x if plan.norm or plan.qkv.updated else None, *weights.tensors, *saved)
        if ctx.needs_input_grad[1]:
            return q, k, v, x
        frozen = [linear.down not in places and linear.up not in places for linear in plan.qkv.members]
        ctx.mark_non_differentiable(*itertools.compress((q, k, v), frozen))
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *incoming: Maybe) -> tuple[Maybe, ...]:
        return node.differentiate(ctx, backward, incoming)


def backward(
    plan: BeforeAttention, shape: torch.Size, wanted: tuple[bool], steps: Steps, x: Maybe, *incoming: Any
) -> tuple[Maybe]:
    heads = zip(incoming, plan.qkv.members, strict=False)
    d_outs = [own if own is None else node.as_rows(own.transpose(1, 2), linear.out) for own, linear in heads]
    d_residual = node.as_rows(incoming[3], shape[2]) if wanted[0] else None
    d_x = _input_grad(plan, shape, wanted[0], steps, node.as_rows(x, shape[2]), d_outs, d_residual)
    return (d_x if d_x is None else d_x.view(shape),)


def _input_grad(
    plan: BeforeAttention, shape: torch.Size, wants_x: bool, steps: Steps, x: Any, d_outs: list[Any], d_residual: Maybe
) -> Maybe:
    rows, width = shape[0] * shape[1], shape[2]
    if (like := next((d_out for d_out in d_outs if d_out is not None), None)) is None:
        return d_residual
    if plan.rotary is not None:
        pairs = zip(d_outs[:2], plan.qkv.members, strict=False)
        d_q, d_k = (like.new_zeros(rows, linear.out) if d_out is None else d_out for d_out, linear in pairs)
        d_outs[:2] = steps.rope_backward(plan.rotary, plan.head_size, d_q, d_k)
    normed = node.cast(steps.norm(plan.norm, x) if plan.norm else x, plan.dtype) if plan.qkv.updated else None
    adds = plan.norm is None and d_residual is not None and d_residual.dtype is plan.dtype
    d_normed = d_residual if adds or not wants_x else like.new_empty(rows, width)  # the other block made it for this
    steps.linears_backward(plan.qkv, normed, d_outs, d_normed, adds)
    if d_normed is None or adds:
        return d_normed
    if plan.norm is None:
        return d_normed if d_residual is None else d_residual.add_(d_normed)
    return steps.norm_backward(plan.norm, x, d_normed, x.dtype, None, d_residual)[0]


_apply = direct(BeforeAttentionNode)


def before_attention(
    plan: BeforeAttention, backend: str, weights: Weights, x: Tensor, rotation: Rotation, seeds: Seeds,
    normed: Maybe = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """q, k and v as [batch, heads, length, size], and the residual for `after_attention`, which alone may read it.

    x is [batch, length, width]. `normed` has the rows of its norm, where the layer before has made that.
    """
    cos, sin = rotation or (None, None)
    if not torch.is_grad_enabled():
        return *node.forward(forward, plan, None, backend, weights, seeds, False, x, normed, cos, sin), x
    places, learning = node.learning(weights)
    found = _apply((plan, backend, weights, seeds, places, normed, cos, sin), x, *learning)
    return found if len(found) == 4 else (*found, x)
