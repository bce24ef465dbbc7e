"""The op as `torch.library` sees it: forward, backward and their fakes, over any kernel backend."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from peft_kernels.ops import recipes
from peft_kernels.ops.low_rank.call import Call, Grads, Saved
from peft_kernels.ops.registration import launcher, register, spread


def _empty_outputs(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    rows = call.x.shape[0]
    out = (call.x if call.residual is None else call.residual).new_empty(rows, call.up.shape[0])
    hidden = call.x.new_empty(rows, call.hidden_width)
    return out, hidden, hidden.new_empty(hidden.shape if call.keeps_preact else 0)


def _empty_grads(x: Tensor, down: Tensor, up: Tensor, wanted: Sequence[bool]) -> Grads:
    shapes = (x.shape, down.shape, up.shape, down.shape[:1], up.shape[:1])
    return Grads(*(x.new_empty(shape) if want else None for shape, want in zip(shapes, wanted, strict=True)))


def _forward(
    x: Tensor, down: Tensor, up: Tensor, down_bias: Tensor | None, up_bias: Tensor | None, residual: Tensor | None,
    seed: Tensor | None, adds_x: bool, scale: float, activation: str, dropout: float, backend: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns out, and the two tensors of `Saved`."""
    call = Call(x, down, up, down_bias, up_bias, residual, seed, adds_x, scale, activation, dropout)
    out, hidden, preact = _empty_outputs(call)
    if x.shape[0]:
        launcher("low_rank", backend).forward(call, out, Saved(hidden, preact))
    return out, hidden, preact


def _backward(
    d_out: Tensor, hidden: Tensor, preact: Tensor, x: Tensor, down: Tensor, up: Tensor, down_bias: Tensor | None,
    seed: Tensor | None, adds_x: bool, scale: float, activation: str, dropout: float,
    wanted: Sequence[bool], backend: str,
) -> list[Tensor]:  # fmt: skip
    """Returns the gradients that are wanted, in the order of `Grads`."""
    grads = _empty_grads(x, down, up, wanted)
    if x.shape[0] == 0:
        return [grad.zero_() for grad in grads if grad is not None]
    call = Call(x, down, up, down_bias, None, None, seed, adds_x, scale, activation, dropout)
    launcher("low_rank", backend).backward(call, d_out, Saved(hidden, preact), grads)
    return [grad for grad in grads if grad is not None]


def _forward_fake(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_outputs(Call(*args[:-1]))


def _backward_fake(*args: Any) -> list[Tensor]:
    _, _, _, x, down, up, *_, wanted, _backend = args
    return [grad for grad in _empty_grads(x, down, up, wanted) if grad is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, down, up, down_bias, _, _, seed, *ctx.options, ctx.backend = inputs
    # No kernel reads down_bias again, but the gradients depend on it, and a second derivative must notice.
    recipes.save(ctx, x, *output[1:], down, up, down_bias, seed)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    result: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if d_out is None:
        return tuple(result)
    *wanted, wants_residual = ctx.needs_input_grad[: len(Grads._fields) + 1]
    x, hidden, preact, *rest = recipes.saved(ctx)
    grads = backward(d_out, hidden, preact, x, *rest, *ctx.options, wanted, ctx.backend) if any(wanted) else []
    result[: len(wanted) + 1] = *spread(wanted, grads), d_out if wants_residual else None
    return tuple(result)


forward = register("low_rank", _forward, _forward_fake, _save, _differentiate)
backward = register("low_rank_backward", _backward, _backward_fake)
