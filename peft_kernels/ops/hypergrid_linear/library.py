"""The op as `torch.library` sees it: forward, backward and their fakes, over any kernel backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops.hypergrid_linear.call import Call, Grads
from peft_kernels.ops.packing import check_values
from peft_kernels.ops.registration import launcher, register, spread


def _empty_output(x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0])]


def _empty_grads(x: Tensor, weight: Tensor, gate: Tensor, wanted: Sequence[bool]) -> Grads:
    kinds = ((x, x.dtype), (weight, weight.dtype), (gate, torch.float32))
    return Grads(*(t.new_empty(t.shape, dtype=d) if want else None for (t, d), want in zip(kinds, wanted, strict=True)))


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor, offsets: Tensor | None, backend: str
) -> list[Tensor]:
    if offsets is not None and offsets.is_cpu:  # a compiled graph has not checked them, and the kernels trust them
        check_values("cu_seqlens", offsets, x.shape[0])
    [y] = _empty_output(x, weight)
    if x.shape[0]:
        launcher("hypergrid_linear", backend).forward(Call(x, weight, bias, gate, offsets), y)
    return [y]


def _backward(
    d_y: Tensor, x: Tensor, weight: Tensor, gate: Tensor, offsets: Tensor | None, wanted: Sequence[bool], backend: str
) -> list[Tensor]:
    """Returns the gradients that are wanted, in the order of `Grads`."""
    grads = _empty_grads(x, weight, gate, wanted)
    if x.shape[0] == 0:
        return [grad.zero_() for grad in grads if grad is not None]
    launcher("hypergrid_linear", backend).backward(Call(x, weight, None, gate, offsets), d_y, grads)
    return [grad for grad in grads if grad is not None]


def _backward_fake(*args: Any) -> list[Tensor]:
    _, x, weight, gate, _, wanted, _ = args
    return [grad for grad in _empty_grads(x, weight, gate, wanted) if grad is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, _, gate, offsets, ctx.backend = inputs
    ctx.save_for_backward(x, weight, gate, offsets)


def _differentiate(ctx: Any, incoming: Tensor | list[Tensor]) -> tuple[Tensor | None, ...]:
    d_y = incoming if isinstance(incoming, Tensor) else incoming[0]
    wants_x, wants_weight, wants_bias, wants_gate = ctx.needs_input_grad[:4]
    wanted = [wants_x, wants_weight, wants_gate]
    d_x, d_weight, d_gate = spread(
        wanted, backward(d_y, *ctx.saved_tensors, wanted, ctx.backend) if any(wanted) else []
    )
    return d_x, d_weight, d_y.sum(0) if wants_bias else None, d_gate, None, None


forward = register("hypergrid_linear", _forward, _empty_output, _save, _differentiate)
backward = register("hypergrid_linear_backward", _backward, _backward_fake)
