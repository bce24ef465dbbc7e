"""Launching the C++ norm kernels."""

import torch
from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.add_norm.call import Grads, Norm


def slots(like: Tensor) -> int:
    return min(4 * torch.get_num_threads(), -(-like.numel() // 16384))


def forward(
    x: Tensor, residual: Tensor | None, bias: Tensor | None, norm: Norm, total: Tensor | None, out: Tensor
) -> None:
    native.run("add_norm_forward", norm, (x, residual, bias, total, out))


def backward(total: Tensor, norm: Norm, d_out: Tensor, grads: Grads, addend: Tensor | None = None) -> None:
    """`addend` is the gradient that reaches the sum by the residual stream."""
    count = slots(total) if grads.parts is None else grads.parts.shape[0]
    native.run("add_norm_backward", norm, (total, d_out, addend, *grads, count))
