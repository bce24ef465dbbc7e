"""A layer's large products: the vendor's, except on the CPUs where ours is measured to be faster.

Without instructions for half precision, PyTorch's product in it is up to sixty times slower than in float32. Ours then
multiplies 16-bit integers, or where those are no faster widens the weight tile by tile. On AMD's processors ours is
also ahead in float32: with AVX2 up to several hundred rows, and with AVX-512 by about a factor of two at any number.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peft_kernels.backends import native, processor
from peft_kernels.ops.registration import register


class FourBit(NamedTuple):
    """A weight [rows, cols] of bitsandbytes, as csrc/cpu/api.h describes it. Whoever makes one checks its sizes."""

    codes: Tensor
    values: Tensor
    scales: Tensor
    scale_codes: Tensor | None
    scale_values: Tensor | None
    offset: Tensor | None
    shift: int
    scale_shift: int
    rows: int
    cols: int
    dtype_code: int  # to which its elements are rounded


def cpu_lacks(dtype: torch.dtype) -> bool:
    return dtype in processor.current().lacks


def may_take(dtype: torch.dtype) -> bool:
    own = processor.current()
    if dtype == torch.float32:
        return own.most_float32_rows > 0 or processor.rounds_float32()
    ahead_of_onednn = dtype == torch.bfloat16 and own.most_float32_rows == math.inf
    return (dtype in own.lacks or ahead_of_onednn) and native.fault() is None


def takes(rows: int, weight: Tensor, rounds: bool = True) -> bool:
    """Whether our kernel makes the product of so many rows with this weight."""
    if not (weight.is_cpu and may_take(weight.dtype)):
        return False
    ahead = weight.itemsize == 2 or 4 < rows <= processor.current().most_float32_rows
    return ahead or (rounds and processor.rounds_float32())


def _ran(
    a: Tensor, b: Tensor | FourBit, turns: bool, bias: Tensor | None, out: Tensor, adds: bool, rounds: bool
) -> bool:
    """Whether our kernel took it. Only that takes operands of two dtypes."""
    if isinstance(b, FourBit):
        operand, half = (None, b), a.itemsize == 2
    elif b.is_cpu and (takes(a.shape[0], b, rounds) or a.dtype != b.dtype) and a.numel() and b.numel():
        operand, half = (b, None), 2 in (a.itemsize, b.itemsize)  # type: ignore[assignment]
    else:
        return False
    native.run("product", (a, *operand, turns, bias, out, adds, rounds and (half or processor.rounds_float32())))
    return True


def multiply(a: Tensor, b: Any, out: Tensor, adds: bool = False, rounds: bool = True) -> Tensor:
    """`out = a b`, or `out += a b`, where `out` is dense. Where our kernel takes it, the dtypes may differ.

    Without `rounds` it is never made in integers. That is for decoding, and for a weight's gradient.
    """
    if _ran(a, b, False, None, out, adds, rounds):
        return out
    return out.addmm_(a, b) if adds else torch.mm(a, b, out=out)


def project(x: Tensor, weight: Any, bias: Tensor | None, out: Tensor, adds: bool = False, rounds: bool = True) -> None:
    """The same for `x weight^T + bias`. With `adds` there is no bias."""
    if _ran(x, weight, True, bias, out, adds, rounds):
        return
    if adds:
        out.addmm_(x, weight.T)
    else:
        torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, rounds: bool = True) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-1], weight.shape[0])]


def _rows(x: Tensor) -> Tensor:
    """The op reshapes for itself, which spares autograd two nodes a call."""
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, rounds: bool = True) -> list[Tensor]:
    [y] = _empty_output(x, weight, bias)
    project(_rows(x), weight, bias, _rows(y), rounds=rounds)
    return [y]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, _, ctx.rounds = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _differentiate(ctx: Any, incoming: Tensor | list[Tensor]) -> tuple[Tensor | None, ...]:
    d_y, (x, weight) = incoming if isinstance(incoming, Tensor) else incoming[0], ctx.saved_tensors
    wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
    return (
        _call(d_y, weight.T, None, ctx.rounds)[0] if wants_x else None,
        _call(_rows(d_y).T, _rows(x).T, None, False)[0] if wants_weight else None,
        _rows(d_y).sum(0) if wants_bias else None,
        None,
    )[: len(ctx.needs_input_grad)]


_call = register("linear", _forward, _empty_output, _save, _differentiate)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, rounds: bool = True) -> Tensor:
    """`F.linear`, for tensors on a CPU that agree in width. The result has the dtype of x."""
    return _call(x, weight, bias, rounds)[0]
