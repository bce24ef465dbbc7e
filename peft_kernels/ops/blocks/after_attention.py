"""From the attention's result to a layer's output: the output projection, the FFN, both residuals and their norms.

Backward keeps the sums and the FFN's first matmuls, and makes the norm's and the activation's results again.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import recipes, traced
from peft_kernels.ops.blocks import node
from peft_kernels.ops.blocks.plan import BESIDE_FFN, AfterAttention, Norm, Seeds, Weights
from peft_kernels.ops.blocks.steps import Maybe, Steps
from peft_kernels.ops.registration import direct

NextNorm = tuple[Norm, Tensor] | None  # the next layer's RMSNorm and its weight, which the last residual add joins


def _rows(
    plan: AfterAttention, next_norm: Norm | None, steps: Steps, seeds: Seeds, attended: Tensor, residual: Tensor,
    next_weight: Maybe,
) -> tuple[Tensor, Maybe]:  # fmt: skip
    [y], saved = steps.linears(plan.output, attended, seeds), steps.saved
    if plan.output_norm is not None:
        saved.append(y)
        y = steps.norm(plan.output_norm, y)
    normed, total, seed = steps.add_norm(plan.norm, y, residual, seeds)
    x, residual = node.cast(normed, plan.dtype), total if plan.pre_norm else normed
    first = steps.linears(plan.first, x, seeds)
    if plan.adapter is not None and not plan.pre_norm:
        residual = steps.adapter(plan.adapter, x, residual, seeds)
    [y] = steps.linears(plan.last, steps.activate(plan.activation, *first), seeds)
    if plan.adapter is not None and plan.pre_norm:
        y = steps.adapter(plan.adapter, x, y, seeds)
    if plan.pre_norm:
        y = steps.gathered(BESIDE_FFN, x, y)
    else:
        residual = steps.gathered(BESIDE_FFN, x, residual)
    saved += *first, total, seed
    if plan.last_norm is not None and not plan.pre_norm:
        out, total, seed = steps.add_norm(plan.last_norm, y, residual, seeds)
        saved += total, seed
        return out, total
    if plan.last_norm is not None:
        saved.append(y)
        y = steps.norm(plan.last_norm, y)
    if next_norm is None:
        return y.add_(residual) if y.dtype is residual.dtype else residual + y, None
    steps.tensors = next_weight, None
    normed, total, _ = steps.add_norm(next_norm._replace(weight=0), y, residual, seeds)
    return total, normed


def forward(
    plan: AfterAttention, next_norm: Norm | None, steps: Steps, seeds: Seeds, attended: Tensor, residual: Tensor,
    next_weight: Maybe,
) -> tuple[Tensor, Maybe]:  # fmt: skip
    batch, length, width = residual.shape
    attended = node.as_rows(attended, attended.numel() // (batch * length))
    steps.saved.append(attended if plan.output.updated else None)
    out, other = _rows(plan, next_norm, steps, seeds, attended, node.as_rows(residual, width), next_weight)
    return out.view(batch, length, width).detach(), other  # autograd would forbid changing a view in place


class AfterAttentionNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], attended: Tensor, residual: Tensor, *learning: Tensor) -> Any:
        plan, _, backend, weights, _, places, next_weight = call
        out, other, rows, *saved = node.forward(forward, *call[:5], True, attended, residual, next_weight)
        node.remember(ctx, plan, backend, weights, places, attended.shape)
        ctx.remakes = None
        ctx.save_for_backward(rows, *weights.tensors, *saved)
        if other is not None:
            ctx.mark_non_differentiable(other)
        return out, other

    @staticmethod
    def backward(ctx: Any, d_out: Maybe, _: None) -> tuple[Maybe, ...]:
        return node.differentiate(ctx, backward, (d_out,))


def backward(
    plan: Any, shape: torch.Size, wanted: tuple[bool, bool], steps: Steps, attended: Maybe, d_out: Maybe
) -> tuple[Maybe, ...]:
    if d_out is None:
        return None, None
    (wants_attended, wants_residual), saved = wanted, steps.saved
    dtype, as_given, d_out = plan.dtype, d_out.shape, node.as_rows(d_out, d_out.shape[2])
    if not plan.pre_norm:
        seed, total = saved.pop(), saved.pop()
        d_residual, d_y = steps.norm_backward(plan.last_norm, total, d_out, dtype, seed)
    elif plan.last_norm is not None:
        d_residual, d_y = d_out, steps.norm_backward(plan.last_norm, saved.pop(), node.cast(d_out, dtype), dtype)[0]
    else:
        d_residual, d_y = d_out, node.cast(d_out, dtype)

    seed, total = saved.pop(), saved.pop()
    first = [saved.pop() for _ in plan.first.members][::-1]
    x: Any = node.cast(steps.norm(plan.norm, total), dtype) if plan.first.updated or plan.adapter else None
    in_place = not plan.pre_norm and d_residual.dtype is dtype  # the norm's result was both x and the residual
    d_x = d_residual if in_place else None
    if plan.adapter is not None and plan.pre_norm:
        d_x = steps.adapter_backward(plan.adapter, x, d_y, False)
    activated = steps.activate(plan.activation, *first) if plan.last.updated else None
    steps.linears_backward(plan.last, activated, (d_y,), d_activated := torch.empty_like(first[0]))
    if plan.adapter is not None and not plan.pre_norm:
        d_x = steps.adapter_backward(plan.adapter, x, node.cast(d_residual, dtype), in_place)
    del activated
    d_first = steps.activate_backward(plan.activation, d_activated, *first)
    del d_activated, first
    if not (wants_attended or wants_residual or steps.learns(plan.output)):
        steps.linears_backward(plan.first, x, d_first, None)
        return None, None
    adds, d_x = d_x is not None, torch.empty_like(d_y) if d_x is None else d_x
    steps.linears_backward(plan.first, x, d_first, d_x, adds)

    if not (plan.pre_norm or in_place):
        d_x = d_residual.add_(d_x)
    d_residual, d_y = steps.norm_backward(plan.norm, total, d_x, dtype, seed, d_residual if plan.pre_norm else None)
    if plan.output_norm is not None:
        d_y = steps.norm_backward(plan.output_norm, saved.pop(), d_y, dtype)[0]
    d_attended = d_y.new_empty(shape) if wants_attended else None
    steps.linears_backward(plan.output, attended, (d_y,), None if d_attended is None else d_attended.view(len(d_y), -1))
    return d_attended, d_residual.view(as_given) if wants_residual else None


_apply = direct(AfterAttentionNode)


def after_attention(
    plan: AfterAttention, backend: str, weights: Weights, attended: Tensor, residual: Tensor, seeds: Seeds,
    next_norm: NextNorm = None,
) -> tuple[Tensor, Maybe]:  # fmt: skip
    """The layer's output. With it come the rows of the sum that a post-LN layer made it of, or of its `next_norm`."""
    norm, weight = next_norm or (None, None)
    if not torch.is_grad_enabled():
        out, other = node.forward(forward, plan, norm, backend, weights, seeds, False, attended, residual, weight)
        return out, other
    places, learning = node.learning(weights)
    return _apply((plan, norm, backend, weights, seeds, places, weight), attended, residual, *learning)


def _norm_again(backend: str, norm: Norm, total: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
    def flat(total: Any, *weights: Maybe) -> tuple[Tensor]:
        return (Steps(backend, Weights(weights), []).norm(norm._replace(weight=0, bias=1), total),)

    made: Any = traced.run(backend, (norm, total.shape), flat, (total, weight, bias))
    return made[0]


def attach_recipe(plan: Any, backend: str, weights: Weights, out: Tensor, total: Maybe, sharded: bool) -> None:
    """A LoRA that reads a post-LN layer's output then keeps nothing more. FSDP frees the norm's weights meanwhile."""
    norm = plan.last_norm
    make, own = partial(_norm_again, backend, norm), (weights.tensors[norm.weight], weights.tensors[norm.bias])
    if sharded or type(own[0]) is not torch.nn.Parameter:
        recipes.attach(out, make, total, parameters=own)
    else:
        recipes.attach(out, make, total, *own)
