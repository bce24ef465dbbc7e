"""The op as `torch.library` sees it: forward, backward and their fakes, over any kernel backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import recipes
from peft_kernels.ops.add_norm.call import Grads, Norm
from peft_kernels.ops.registration import launcher, register, spread


def _adds(residual: Tensor | None, seed: Tensor | None) -> bool:
    return residual is not None or seed is not None


def _empty_outputs(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """The result, and the sum; that is empty where x itself is the sum."""
    like = x if residual is None else residual
    return like.new_empty(x.shape), like.new_empty(x.shape if _adds(residual, rest[2]) else 0)


def _forward(
    x: Tensor, residual: Tensor | None, bias: Tensor | None, weight: Tensor, seed: Tensor | None, dropout: float,
    eps: float, rms: bool, backend: str, shift: float = 0.0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, total = _empty_outputs(x, residual, bias, weight, seed)
    if out.numel():
        norm = Norm(weight, seed, dropout, eps, rms, shift)
        launcher("add_norm", backend).forward(x, residual, bias, norm, total if total.numel() else None, out)
    return out, total


def _empty_grads(wanted: Sequence[bool], x_dtype: torch.dtype, d_out: Tensor, *_: Any) -> list[Tensor]:
    kinds = ((d_out.shape, d_out.dtype), (d_out.shape, x_dtype), ((2, d_out.shape[1]), torch.float32))
    return [d_out.new_empty(shape, dtype=dtype) for (shape, dtype), want in zip(kinds, wanted, strict=True) if want]


def _backward(
    wanted: Sequence[bool], x_dtype: torch.dtype, d_out: Tensor, total: Tensor, weight: Tensor, seed: Tensor | None,
    dropout: float, eps: float, rms: bool, backend: str, shift: float = 0.0,
) -> list[Tensor]:  # fmt: skip
    """Returns those that are wanted of the sum's gradient, x's, and the weight's stacked on the bias's."""
    grads, kernels = _empty_grads(wanted, x_dtype, d_out), launcher("add_norm", backend)
    if not d_out.numel():
        return [grad.zero_() for grad in grads]
    d_total, d_x, d_both = spread(wanted, grads)
    parts = None if d_both is None else d_both.new_empty(kernels.slots(total), *d_both.shape)
    kernels.backward(total, Norm(weight, seed, dropout, eps, rms, shift), d_out, Grads(d_total, d_x, parts))
    if parts is not None:
        torch.sum(parts, 0, out=d_both)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, _, weight, seed, *ctx.options = inputs
    ctx.x_dtype = x.dtype
    ctx.save_for_backward(output[1] if _adds(residual, seed) else x, weight, seed)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    result: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if d_out is None:
        return tuple(result)
    total, weight, seed = ctx.saved_tensors
    if torch.is_grad_enabled():  # a second derivative has to meet the kernel's refusal
        total = total.detach().requires_grad_()
    wants_x, wants_residual, wants_bias, wants_weight = ctx.needs_input_grad[:4]
    shares = seed is None and ctx.x_dtype == total.dtype  # x's gradient is the sum's
    wanted = [wants_residual or (wants_x and shares), wants_x and not shares, wants_bias or wants_weight]
    d_total, d_x, d_both = spread(wanted, backward(wanted, ctx.x_dtype, d_out, total, weight, seed, *ctx.options))
    result[:2] = (d_total if shares else d_x) if wants_x else None, d_total if wants_residual else None
    if d_both is not None:
        result[2:4] = d_both[1] if wants_bias else None, d_both[0] if wants_weight else None
    return tuple(result)


forward = register("add_norm", _forward, _empty_outputs, _save, _differentiate)
backward = register("add_norm_backward", _backward, _empty_grads)


def add_norm(x: Tensor, residual: Tensor | None, bias: Tensor | None, norm: Norm, backend: str) -> Tensor:
    out, total = forward(x, residual, bias, *norm[:5], backend, norm.shift)
    eps, rms, shift = norm[3:]

    def again(total: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
        return _forward(total, None, bias, weight, None, 0.0, eps, rms, backend, shift)[0]

    recipes.attach(out, again, total if _adds(residual, norm.seed) else x, parameters=(bias, norm.weight))
    return out
