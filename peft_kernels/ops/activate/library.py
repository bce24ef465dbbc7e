"""The op as `torch.library` sees it: forward, backward and their fakes, over any kernel backend."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from peft_kernels.ops import recipes
from peft_kernels.ops.activate.call import Call
from peft_kernels.ops.registration import launcher, register, spread


def _empty_output(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape)]


def _forward(
    x: Tensor, up: Tensor | None, seed: Tensor | None, activation: str, dropout: float, backend: str
) -> list[Tensor]:
    [out] = _empty_output(x)
    if out.numel():
        launcher("activate", backend).forward(Call(x, up, seed, activation, dropout), out)
    return [out]


def _empty_grads(wanted: Sequence[bool], d_out: Tensor, *_: Any) -> list[Tensor]:
    return [d_out.new_empty(d_out.shape) for want in wanted if want]


def _backward(
    wanted: Sequence[bool], d_out: Tensor, x: Tensor, up: Tensor | None, seed: Tensor | None, activation: str,
    dropout: float, backend: str,
) -> list[Tensor]:  # fmt: skip
    grads = _empty_grads(wanted, d_out)
    if d_out.numel():
        launcher("activate", backend).backward(Call(x, up, seed, activation, dropout), d_out, *spread(wanted, grads))
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, up, seed, *ctx.options = inputs
    ctx.save_for_backward(None if up is None and ctx.options[0] == "none" else x, up, seed)


def _differentiate(ctx: Any, incoming: Tensor | list[Tensor]) -> tuple[Tensor | None, ...]:
    d_out, (x, up, seed) = incoming if isinstance(incoming, Tensor) else incoming[0], ctx.saved_tensors
    wanted = [ctx.needs_input_grad[0], up is not None and ctx.needs_input_grad[1]]
    grads = backward(wanted, d_out, d_out if x is None else x, up, seed, *ctx.options)  # dropout alone needs no x
    return *spread(wanted, grads), None, None, None, None


forward = register("activate", _forward, _empty_output, _save, _differentiate)
backward = register("activate_backward", _backward, _empty_grads)


def activate(call: Call, backend: str) -> Tensor:
    [out], options = forward(*call, backend), (call.activation, call.dropout, backend)
    recipes.attach(out, lambda *tensors: _forward(*tensors, *options)[0], call.x, call.up, call.seed)  # type: ignore[call-arg]
    return out
