"""A layer's large products: the vendor's, except on the CPUs where ours is measured to be faster.

Without instructions for half precision, PyTorch's product in it is up to sixty times slower than in float32, so ours
widens the weight tile by tile. On AMD's processors ours is also ahead in float32: with AVX2 up to several hundred rows,
and with AVX-512 by about a factor of two at any number.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.registration import register

_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@functools.cache
def most_float32_rows() -> float:
    found = torch.cpu.get_capabilities()
    if not (str(found.get("cpu_name")).startswith("AMD") and found.get("avx2")):
        return 0
    return math.inf if found.get("avx512_f") else 768


@functools.cache
def cpu_lacks(dtype: torch.dtype) -> bool:
    return dtype in _INSTRUCTIONS and not any(map(torch.cpu.get_capabilities().get, _INSTRUCTIONS[dtype]))


def _is_ahead_in(dtype: torch.dtype) -> bool:
    """Of oneDNN, on a processor that has instructions for the dtype."""
    return dtype == torch.bfloat16 and most_float32_rows() == math.inf


def may_take(dtype: torch.dtype) -> bool:
    ahead = most_float32_rows() > 0 if dtype == torch.float32 else cpu_lacks(dtype) or _is_ahead_in(dtype)
    return ahead and native.fault() is None


def takes(rows: int, weight: Tensor) -> bool:
    """Whether our kernel makes the product of so many rows with this weight."""
    return weight.is_cpu and may_take(weight.dtype) and (weight.itemsize == 2 or 4 < rows <= most_float32_rows())


def multiply(a: Tensor, b: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    """`out = a b`, or `out += a b`, where `out` is dense. Where our kernel takes it, the others may be float32."""
    if b.is_cpu and takes(a.shape[0], b) and a.numel() and b.numel():
        native.run("product", (a, b, False, None, out, adds))
        return out
    return out.addmm_(a, b) if adds else torch.mm(a, b, out=out)


def project(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, adds: bool = False) -> None:
    """The same for `x weight^T + bias`. With `adds` there is no bias."""
    if weight.is_cpu and takes(x.shape[0], weight) and x.numel() and weight.numel():
        native.run("product", (x, weight, True, bias, out, adds))
    elif adds:
        out.addmm_(x, weight.T)
    else:
        torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-1], weight.shape[0])]


def _rows(x: Tensor) -> Tensor:
    """The op reshapes for itself, which spares autograd two nodes a call."""
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    [y] = _empty_output(x, weight, bias)
    project(_rows(x), weight, bias, _rows(y))
    return [y]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _differentiate(ctx: Any, incoming: Tensor | list[Tensor]) -> tuple[Tensor | None, ...]:
    d_y, (x, weight) = incoming if isinstance(incoming, Tensor) else incoming[0], ctx.saved_tensors
    wants_x, wants_weight, wants_bias = ctx.needs_input_grad
    return (
        _call(d_y, weight.T, None)[0] if wants_x else None,
        _call(_rows(d_y).T, _rows(x).T, None)[0] if wants_weight else None,
        _rows(d_y).sum(0) if wants_bias else None,
    )


_call = register("linear", _forward, _empty_output, _save, _differentiate)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for tensors on a CPU that agree in dtype and width."""
    return _call(x, weight, bias)[0]
