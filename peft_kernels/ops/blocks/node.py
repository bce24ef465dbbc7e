"""What the two blocks' autograd nodes share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops import recipes, registration, traced
from peft_kernels.ops.blocks.plan import Seeds, Weights
from peft_kernels.ops.blocks.steps import Maybe, Steps


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def as_rows(tensor: Any, width: int) -> Any:
    return tensor if tensor is None or tensor.shape[1:] == (width,) else tensor.contiguous().view(-1, width)


def _may_be_checkpointed() -> bool:
    replays = torch._C._current_graph_task_id() != -1
    return replays or not torch.is_grad_enabled() or recipes.packing_hook() is not None


def seeds(backend: str, device: torch.device, first: int, second: int) -> tuple[Seeds, Seeds]:
    """Of a layer's two blocks. On a CPU they are the very draws that its own modules make, each when its block begins.

    A GPU makes all in one launch, unless the layer may be checkpointed: its masks must not depend on how it ran.
    """
    if backend == "triton" and first + second and not _may_be_checkpointed():
        drawn = tuple(rng.draw_seeds(device, first + second))
        return iter(drawn[:first]), iter(drawn[first:])
    return map(rng.draw_seed, [device] * first), map(rng.draw_seed, [device] * second)


def forward(
    body: Callable[..., Sequence[Maybe]], plan: Any, options: Hashable, backend: str, weights: Weights, seeds: Seeds,
    saves: bool, *inputs: Any,
) -> Sequence[Any]:  # fmt: skip
    """`body(plan, options, steps, seeds, *inputs)`: its results, and with `saves` what it keeps for backward."""

    def flat(*tensors: Any) -> Sequence[Maybe]:
        steps = Steps(backend, weights._replace(tensors=tensors[len(own) :]), [])
        results = body(plan, options, steps, iter(tensors[len(inputs) : len(own)]), *tensors[: len(inputs)])
        return (*results, *steps.saved) if saves else results

    own = *inputs, *seeds
    if weights.quantised:  # they are no tensors of the call
        return flat(*own, *weights.tensors)
    key = body, plan, options, inputs[0].shape, saves, weights.gathered, weights.rounds
    return traced.run(backend, key, flat, (*own, *weights.tensors))


def learning(weights: Weights) -> tuple[tuple[int, ...], list[Any]]:
    """The places of the weights that are inputs of a node, and those weights. A frozen one is only saved."""
    places = tuple([place for place, own in enumerate(weights.tensors) if own is not None and own.requires_grad])
    return places, [weights.tensors[place] for place in places]


def remember(ctx: Any, plan: object, backend: str, weights: Weights, places: tuple[int, ...], shape: object) -> None:
    ctx.call = plan, backend, weights.quantised, len(weights.tensors), places, shape
    ctx.set_materialize_grads(False)


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: tuple[Maybe, ...], *sources: Maybe) -> tuple[Maybe, ...]:
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Maybe) -> NoReturn:
        registration._refuse_second_derivative(ctx)


def differentiate(ctx: Any, body: Callable[..., Sequence[Maybe]], incoming: tuple[Maybe, ...]) -> tuple[Maybe, ...]:
    """A node's inputs are its call, activations, and the weights that learn. It saved an activation, then all weights.

    `body(plan, shape, wanted, steps, x, *incoming)` gives the activations' gradients.
    """

    def flat(x: Maybe, *rest: Maybe) -> Sequence[Maybe]:
        saved = list(rest[len(incoming) :])
        steps = Steps(backend, Weights(tuple(saved[:count]), quantised), saved, places)
        return *body(plan, shape, wanted, steps, x, *rest[: len(incoming)]), *map(steps.grads.get, places)

    (plan, backend, quantised, count, places, shape), (x, *kept) = ctx.call, recipes.saved(ctx)
    wanted = ctx.needs_input_grad[1 : -len(places) or None]
    if torch.is_grad_enabled():
        with torch.no_grad():
            grads = None, *flat(x, *incoming, *kept)
        return _NoSecondDerivative.apply(grads, x, *incoming, *kept[:count], torch.empty(0, requires_grad=True))
    if quantised:
        return None, *flat(x, *incoming, *kept)
    return None, *traced.run(backend, (body, plan, shape, wanted, places), flat, (x, *incoming, *kept))
