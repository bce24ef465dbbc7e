"""Both blocks and the attention between them as one autograd node, where that attention runs on our kernels alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from peft_kernels.ops import recipes
from peft_kernels.ops.blocks import after_attention, before_attention, node
from peft_kernels.ops.blocks.after_attention import NextNorm
from peft_kernels.ops.blocks.before_attention import Rotation
from peft_kernels.ops.blocks.plan import AfterAttention, BeforeAttention, Norm, Seeds, Weights
from peft_kernels.ops.blocks.steps import Maybe, Steps
from peft_kernels.ops.prefix_attention import planned
from peft_kernels.ops.registration import direct

_OF_ATTENTION = 14  # tensors that it saves, right after the weights


class Layer(NamedTuple):
    before: BeforeAttention
    attention: planned.Plan  # without its tensors
    after: AfterAttention
    split: int  # the place of the second block's first tensor


def _forward(
    plan: Layer, next_norm: Norm | None, steps: Steps, seeds: Seeds, x: Tensor, normed: Maybe, cos: Maybe, sin: Maybe,
    next_weight: Maybe, prefix_k: Maybe, prefix_v: Maybe, *shared: Any,
) -> tuple[Tensor, Maybe]:  # fmt: skip
    q, k, v = before_attention.forward(plan.before, None, steps.part(0, plan.split), seeds, x, normed, cos, sin)
    attention, seed = plan.attention.with_tensors(*shared), next(seeds) if plan.attention.drops else None
    attended, lse = planned.forward(attention, attention.call(q, k, v, prefix_k, prefix_v, seed))
    steps.saved[:0] = attended, lse, q, k, v, prefix_k, prefix_v, seed, *shared
    return after_attention.forward(plan.after, next_norm, steps.part(plan.split), seeds, attended, x, next_weight)


def _backward(
    plan: Layer, shape: torch.Size, wanted: tuple[bool, ...], steps: Steps, x: Maybe, d_out: Tensor
) -> tuple[Maybe, ...]:
    (attended, lse, *own), second = steps.saved[len(steps.tensors) :][:_OF_ATTENTION], steps.part(plan.split)
    rows = attended.view(shape[0] * shape[1], -1)
    found: Any = after_attention.backward(plan.after, attended.shape, (True, True), second, rows, d_out)
    d_attended, d_residual = found
    steps.saved.pop()  # those rows
    attention, wanted = plan.attention.with_tensors(*own[6:]), (True, True, True, *wanted[1:], False)
    grads = planned.backward(attention, attention.call(*own[:6]), wanted, d_attended, attended, lse)
    first, pairs = steps.part(0, plan.split), zip(grads[3:5], own[3:5], strict=True)
    d_prefix = [None if grad is None else grad.view(like.shape) for grad, like in pairs]
    return *before_attention.backward(plan.before, shape, (True,), first, x, *grads[:3], d_residual), *d_prefix


class WholeLayerNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, prefix_k: Maybe, prefix_v: Maybe, *learning: Tensor) -> Any:
        plan, _, backend, weights, _, places, inputs, shared = call
        out, other, *saved = node.forward(_forward, *call[:5], True, x, *inputs, prefix_k, prefix_v, *shared)
        node.remember(ctx, plan, backend, weights, places, x.shape)
        recipes.save(ctx, x if plan.before.norm or plan.before.qkv.updated else None, *weights.tensors, *saved)
        if other is not None:
            ctx.mark_non_differentiable(other)
        return out, other

    @staticmethod
    def backward(ctx: Any, d_out: Maybe, _: None) -> tuple[Maybe, ...]:
        return (None,) * len(ctx.needs_input_grad) if d_out is None else node.differentiate(ctx, _backward, (d_out,))


_apply = direct(WholeLayerNode)


def takes(x: Tensor, weights: tuple[Weights, Weights]) -> bool:
    """A checkpointed layer, which is known by its hook on saved tensors, has to save the same when it is replayed.

    It would not, since a replay begins with no plan for attention.
    """
    learns = x.requires_grad and torch.is_grad_enabled()
    return learns and not (weights[0].quantised or weights[1].quantised) and recipes.packing_hook() is None


def whole_layer(
    before: BeforeAttention, attention: planned.Plan, after: AfterAttention, backend: str,
    weights: tuple[Weights, Weights], x: Tensor, rotation: Rotation, prefix: tuple[Maybe, Maybe],
    seeds: tuple[Seeds, Seeds], normed: Maybe, next_norm: NextNorm,
) -> tuple[Tensor, Maybe]:  # fmt: skip
    """The arguments and the results are those of the two blocks, and of `planned.Plan.run`."""
    plan = Layer(before, attention.with_tensors(None), after, len(weights[0].tensors))
    both, (norm, weight) = Weights(weights[0].tensors + weights[1].tensors), next_norm or (None, None)
    drawn = iter((*seeds[0], *attention.seeds(x.device), *seeds[1]))
    places, learning = node.learning(both)
    inputs, shared = (normed, *(rotation or (None, None)), weight), (attention.no_prefix, *attention.terms)
    return _apply(
        (plan, norm, backend, both, drawn, places, inputs, shared), x, *attention.placed(*prefix, x), *learning
    )
