"""A linear layer on a 4-bit weight, which the CPU's matmul unpacks a tile at a time."""

from typing import Any

import torch
from torch import Tensor

from peft_kernels.ops import products
from peft_kernels.ops.products import FourBit


def _product(x: Tensor, weight: FourBit, bias: Tensor | None, forward: bool, rounds: bool = True) -> Tensor:
    out = x.new_empty(*x.shape[:-1], weight.rows if forward else weight.cols)
    rows, results = x.reshape(-1, x.shape[-1]), out.view(-1, out.shape[-1])
    if forward:
        products.project(rows, weight, bias, results, rounds=rounds)
    else:
        products.multiply(rows, weight, results)
    return out


class _Linear(torch.autograd.Function):
    """Each direction is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: FourBit, bias: Tensor | None, forward: bool) -> Tensor:
        ctx.weight, ctx.forward = weight, forward
        return _product(x, weight, bias, forward)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        wants_x, _, wants_bias, _ = ctx.needs_input_grad
        d_x = _Linear.apply(d_y, ctx.weight, None, not ctx.forward) if wants_x else None
        return d_x, None, d_y.reshape(-1, d_y.shape[-1]).sum(0) if wants_bias else None, None


def linear(x: Tensor, weight: FourBit, bias: Tensor | None, rounds: bool) -> Tensor:
    """`F.linear`, for a plain tensor on a CPU that is not empty. `rounds` is heeded without gradients."""
    return _Linear.apply(x, weight, bias, True) if torch.is_grad_enabled() else _product(x, weight, bias, True, rounds)
