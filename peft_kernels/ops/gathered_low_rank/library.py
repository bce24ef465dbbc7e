"""The op as `torch.library` sees it: forward, backward and their fakes, over any kernel backend."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import recipes
from peft_kernels.ops.gathered_low_rank.call import Call, Pass
from peft_kernels.ops.registration import launcher, register, spread

_CALL = (
    "Tensor x, Tensor down, Tensor up, Tensor? down_bias, Tensor? up_bias, Tensor? residual, Tensor ids, Tensor table, "
    "Tensor? seed, int hidden_width, str backend"
)
_DIFFERENTIABLE = Call._fields.index("residual")


def _empty_outputs(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the activations before and after."""
    call = Call(*args[:-1])
    out = (call.x if call.residual is None else call.residual).new_empty(call.x.shape[0], call.up.shape[1])
    preact = call.x.new_empty(call.x.shape[0], call.hidden_width, dtype=torch.float32)
    return out, preact, torch.empty_like(preact)


def outputs(call: Call, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    found = _empty_outputs(*call, backend)
    if call.x.shape[0]:
        launcher("gathered_low_rank", backend).through(call, Pass(call.x, call.down, call.up, *found, False))
    return found


def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return outputs(Call(*args[:-1]), args[-1])


def repeated(call: Call, backend: str) -> Callable[[Tensor, Tensor], Tensor]:
    through, (like, *thin) = launcher("gathered_low_rank", backend).through, _empty_outputs(*call, backend)
    rest, flat, flat_out = call[_DIFFERENTIABLE + 1 :], call.x.shape, like.shape
    weights = call[1:_DIFFERENTIABLE]

    def run(x: Tensor, residual: Tensor) -> Tensor:
        x, out = x.reshape(flat), residual.new_empty(flat_out)
        through(Call(x, *weights, residual.reshape(flat_out), *rest), Pass(x, *weights[:2], out, *thin, False))  # type: ignore[call-arg,arg-type]
        return out.view(residual.shape)

    return run


def _empty_grads(wanted: Sequence[bool], d_out: Tensor, preact: Tensor, hidden: Tensor, *args: Any) -> list[Tensor]:
    return [like.new_empty(like.shape) for like, want in zip(args, wanted, strict=False) if want]


def _backward(wanted: Sequence[bool], d_out: Tensor, preact: Tensor, hidden: Tensor, *args: Any) -> list[Tensor]:
    call, kernels = Call(*args[:-1]), launcher("gathered_low_rank", args[-1])
    grads = _empty_grads(wanted, d_out, preact, hidden, *args)
    if not call.x.shape[0]:
        return [grad.zero_() for grad in grads]
    (d_x, d_down, d_up, d_down_bias, d_up_bias), d_z = spread(wanted, grads), torch.empty_like(hidden)
    d_out = d_out.to(call.x.dtype)
    if d_x is not None or d_down is not None or d_down_bias is not None:
        kernels.through(call, Pass(d_out, call.up, call.down, d_x, preact, d_z, True))
    if d_down is not None:
        kernels.weight_grad(call, d_z, call.x, d_down, True)
    if d_up is not None:
        kernels.weight_grad(call, hidden, d_out, d_up, False)
    for grad, by_token in ((d_down_bias, d_z), (d_up_bias, d_out)):
        if grad is not None:
            owns = (torch.arange(len(grad), device=grad.device)[:, None] == call.ids) & (call.table[:, 1:2] > 0)
            by_sequence = by_token.unflatten(0, (len(call.ids), -1)).sum(1, dtype=torch.float32)
            grad.copy_(torch.where(owns[..., None], by_sequence, 0).sum(1))
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.hidden_width, ctx.backend = inputs
    tensors[_DIFFERENTIABLE] = None
    recipes.save(ctx, *tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    result: list[Tensor | None] = [None] * (len(Call._fields) + 1)
    if d_out is not None:
        *tensors, preact, hidden = recipes.saved(ctx)
        *wanted, wants_residual = ctx.needs_input_grad[: _DIFFERENTIABLE + 1]
        grads = backward(wanted, d_out, preact, hidden, *tensors, ctx.hidden_width, ctx.backend) if any(wanted) else []
        result[: _DIFFERENTIABLE + 1] = *spread(wanted, grads), d_out if wants_residual else None
    return tuple(result)


forward = register(
    "gathered_low_rank",
    _forward,
    _empty_outputs,
    _save,
    _differentiate,
    schema=f"({_CALL}) -> (Tensor, Tensor, Tensor)",
)
backward = register(
    "gathered_low_rank_backward", _backward, _empty_grads,
    schema=f"(bool[] wanted, Tensor d_out, Tensor preact, Tensor hidden, {_CALL}) -> Tensor[]",
)  # fmt: skip
