"""The op as `torch.library` sees it: forward, backward and their fakes, over any kernel backend."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from peft_kernels.ops.registration import launcher, register, spread
from peft_kernels.ops.rope.call import Call


def _empty_outputs(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _forward(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, size: int,
    eps: float, shift: float, backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    outs = _empty_outputs(q, k)
    if q.shape[0]:
        launcher("rope", backend).forward(Call(q, k, cos, sin, q_weight, k_weight, size, eps, shift), *outs)
    return outs


def _empty_grads(wanted: Sequence[bool], *d_outs: Any) -> list[Tensor]:
    return [d_out.new_empty(d_out.shape) for d_out, want in zip(d_outs, wanted, strict=False) if want]


def _backward(
    wanted: Sequence[bool], d_q_out: Tensor, d_k_out: Tensor, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None, size: int, eps: float, shift: float, backend: str,
) -> list[Tensor]:  # fmt: skip
    grads = _empty_grads(wanted, d_q_out, d_k_out)
    if q.shape[0]:
        call = Call(q, k, cos, sin, q_weight, k_weight, size, eps, shift)
        launcher("rope", backend).backward(call, d_q_out, d_k_out, *spread(wanted, grads))
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, cos, sin, q_weight, k_weight, *ctx.options = inputs
    ctx.save_for_backward(cos, sin, q_weight, k_weight, *(() if q_weight is None else (q, k)))


def _differentiate(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:2])
    inputs = saved[4:] or d_outs  # a rotation alone needs neither q nor k
    return *spread(wanted, backward(wanted, *d_outs, *inputs, *saved[:4], *ctx.options)), *[None] * 8


forward = register("rope", _forward, _empty_outputs, _save, _differentiate)
backward = register("rope_backward", _backward, _empty_grads)
