"""What the two blocks' autograd nodes share."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops import recipes, registration, traced
from peft_kernels.ops.blocks.plan import Seeds, Weights
from peft_kernels.ops.blocks.steps import Maybe, Steps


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


def forward(
    body: Callable[..., Sequence[Maybe]], plan: Any, options: Hashable, backend: str, weights: Weights, seeds: Seeds,
    saves: bool, *inputs: Any,
) -> Sequence[Any]:  # fmt: skip
    """`body(plan, options, steps, seeds, *inputs)`: its results, and with `saves` what it keeps for backward."""

    def flat(*tensors: Any) -> Sequence[Maybe]:
        steps = Steps(backend, weights._replace(tensors=tensors[len(own) :]), [])
        results = body(plan, options, steps, iter(tensors[len(inputs) : len(own)]), *tensors[: len(inputs)])
        return (*results, *steps.saved) if saves else results

    own = *inputs, *itertools.islice(seeds, plan.seeds)
    if weights.quantised or weights.gathered:  # bitsandbytes launches by itself
        return flat(*own, *weights.tensors)
    return traced.run(backend, (body, plan, options, inputs[0].shape, saves), flat, (*own, *weights.tensors))


def remember(ctx: Any, plan: object, backend: str, weights: Weights, shape: torch.Size) -> None:
    ctx.call = plan, backend, weights.quantised, shape
    ctx.set_materialize_grads(False)


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: tuple[Maybe, ...], *sources: Maybe) -> tuple[Maybe, ...]:
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Maybe) -> NoReturn:
        registration._refuse_second_derivative(ctx)


def differentiate(
    ctx: Any, body: Callable[..., Sequence[Maybe]], first: int, incoming: tuple[Maybe, ...]
) -> tuple[Maybe, ...]:
    """A node's inputs are its call, activations, and from `first` on the weights. It saved one activation first.

    `body(plan, shape, wanted, steps, x, *incoming)` gives the activations' gradients.
    """

    def flat(x: Maybe, *rest: Maybe) -> Sequence[Maybe]:
        saved = list(rest[len(incoming) :])
        steps = Steps(backend, Weights(tuple(saved[: len(wanted) - first]), quantised), saved, wanted[first:])
        return *body(plan, shape, wanted[1:first], steps, x, *rest[: len(incoming)]), *steps.grads

    (plan, backend, quantised, shape), wanted, (x, *kept) = ctx.call, ctx.needs_input_grad, recipes.saved(ctx)
    if torch.is_grad_enabled():
        with torch.no_grad():
            grads = None, *flat(x, *incoming, *kept)
        weights = kept[: len(wanted) - first]
        return _NoSecondDerivative.apply(grads, x, *incoming, *weights, torch.empty(0, requires_grad=True))
    if quantised:
        return None, *flat(x, *incoming, *kept)
    return None, *traced.run(backend, (body, plan, shape, wanted), flat, (x, *incoming, *kept))
