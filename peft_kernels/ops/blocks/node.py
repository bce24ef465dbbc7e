"""What the two blocks' autograd nodes share."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops import recipes, registration
from peft_kernels.ops.blocks.plan import Weights
from peft_kernels.ops.blocks.steps import Maybe, Steps


def is_plain_eager(*tensors: Tensor) -> bool:
    """Whether no tracer, mode, transform or special kind of tensor has to see the ops of a call."""
    return registration.is_plain(tensors)


def direct(function: Any) -> Callable[..., Any]:
    """`function.apply`, without its search of the arguments for wrappers of torch.func."""
    return super(torch.autograd.Function, function).apply


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def as_rows(tensor: Tensor, rows: int) -> Tensor:
    return tensor.contiguous().view(rows, -1)


def seeds(backend: str, device: torch.device, count: int) -> Iterator[Tensor]:
    """On a CPU they are the very draws that the layer's own modules make. A GPU makes all in one launch."""
    if backend == "triton" and count:
        return iter(rng.draw_seeds(device, count))
    return map(rng.draw_seed, [device] * count)


def remember(ctx: Any, plan: object, backend: str, weights: Weights, x: Tensor) -> None:
    ctx.plan, ctx.backend, ctx.quantised, ctx.shape = plan, backend, weights.quantised, x.shape
    ctx.set_materialize_grads(False)


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: tuple[Maybe, ...], *sources: Maybe) -> tuple[Maybe, ...]:
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Maybe) -> NoReturn:
        registration._refuse_second_derivative(ctx)


def differentiate(ctx: Any, backward: Callable[..., Any], first: int, incoming: tuple[Maybe, ...]) -> tuple[Maybe, ...]:
    """A node's inputs are its call, activations, and from `first` on the weights. It saved one activation first."""
    wanted, (x, *saved) = ctx.needs_input_grad[first:], recipes.saved(ctx)
    steps = Steps(ctx.backend, Weights(tuple(saved[: len(wanted)]), ctx.quantised), saved, wanted)
    if not torch.is_grad_enabled():
        return None, *backward(ctx, steps, x, *incoming), *steps.grads
    with torch.no_grad():
        grads = None, *backward(ctx, steps, x, *incoming), *steps.grads
    return _NoSecondDerivative.apply(grads, x, *incoming, *steps.tensors, torch.empty(0, requires_grad=True))
