"""From a layer's input to q, k and v: the norm, the three projections with their LoRAs, and RoPE."""

from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import recipes
from peft_kernels.ops.blocks import node
from peft_kernels.ops.blocks.plan import ABSENT, BeforeAttention, Seeds, Weights
from peft_kernels.ops.blocks.steps import Maybe, Steps

Rotation = tuple[Tensor, Tensor] | None  # cos and sin, [P, head size]; row r takes r % P


def _forward(
    plan: BeforeAttention, batch: int, steps: Steps, seeds: Seeds, x: Tensor, normed: Maybe, cos: Any, sin: Any
) -> list[Tensor]:
    if normed is None:
        normed = x if plan.norm is None else steps.norm(plan.norm, x)
    q, k, v = steps.linears(plan.qkv, node.cast(normed, plan.dtype), seeds)
    if plan.rotary is not None:
        q, k = steps.rope(plan.rotary, plan.head_size, q, k, cos, sin)
    length, size, heads = x.shape[0] // batch, plan.head_size, []
    for linear, rows in zip(plan.qkv.members, (q, k, v), strict=True):
        width = linear.out
        heads.append(rows.as_strided((batch, width // size, length, size), (length * width, size, width, 1)))
    return heads


class BeforeAttentionNode(torch.autograd.Function):
    """It hands x on as a fourth result, so that the residual's gradient comes here and needs no sum of its own."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, *tensors: Maybe) -> tuple[Tensor, ...]:
        plan, batch, backend, weights, seeds, *rest = call
        found = node.forward(_forward, plan, batch, backend, weights, seeds, True, x, *rest)
        heads = found[:3]
        node.remember(ctx, plan, backend, weights, x.shape)
        recipes.save(ctx, x if plan.norm or plan.qkv.updated else None, *tensors, *found[3:])
        wants_x, wanted = ctx.needs_input_grad[1], ctx.needs_input_grad[2:]
        if not wants_x:
            frozen = (linear.down == ABSENT or not (wanted[linear.down] or wanted[linear.up]) for linear in plan.qkv[0])
            ctx.mark_non_differentiable(*(rows for rows, is_frozen in zip(heads, frozen, strict=True) if is_frozen))
        return (*heads, x) if wants_x else tuple(heads)

    @staticmethod
    def backward(ctx: Any, *incoming: Maybe) -> tuple[Maybe, ...]:
        return node.differentiate(ctx, _backward, 2, incoming)


def _backward(
    plan: BeforeAttention, shape: torch.Size, wanted: tuple[bool], steps: Steps, x: Any, *incoming: Maybe
) -> tuple[Maybe, ...]:
    (rows, width), [wants_x] = shape, wanted
    d_outs = [None if heads is None else node.as_rows(heads.transpose(1, 2), rows) for heads in incoming[:3]]
    d_residual = incoming[3] if wants_x else None
    if (like := next((d_out for d_out in d_outs if d_out is not None), None)) is None:
        return (d_residual,)
    if plan.rotary is not None:
        pairs = zip(d_outs[:2], plan.qkv.members, strict=False)
        d_q, d_k = (like.new_zeros(rows, linear.out) if d_out is None else d_out for d_out, linear in pairs)
        d_outs[:2] = steps.rope_backward(plan.rotary, plan.head_size, d_q, d_k)
    normed = node.cast(steps.norm(plan.norm, x) if plan.norm else x, plan.dtype) if plan.qkv.updated else None
    adds = plan.norm is None and d_residual is not None and d_residual.dtype is plan.dtype
    d_normed = d_residual if adds or not wants_x else like.new_empty(rows, width)  # the other block made it for this
    steps.linears_backward(plan.qkv, normed, d_outs, d_normed, adds)
    if d_normed is None or adds:
        return (d_normed,)
    if plan.norm is None:
        return (d_normed if d_residual is None else d_residual.add_(d_normed),)
    return (steps.norm_backward(plan.norm, x, d_normed, x.dtype, None, d_residual)[0],)


_apply = node.direct(BeforeAttentionNode)


def before_attention(
    plan: BeforeAttention, backend: str, weights: Weights, x: Tensor, batch: int, rotation: Rotation, seeds: Seeds,
    normed: Maybe = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """q, k and v as [batch, heads, length, size], and the residual for `after_attention`, which alone may read it.

    x is dense [batch × length, width]. `normed` is its norm, where the layer before has made that.
    """
    call, (cos, sin) = (plan, batch, backend, weights, seeds), rotation or (None, None)
    if not torch.is_grad_enabled():
        return *node.forward(_forward, *call, False, x, normed, cos, sin), x
    found = _apply((*call, normed, cos, sin), x, *weights.tensors)
    return found if len(found) == 4 else (*found, x)
