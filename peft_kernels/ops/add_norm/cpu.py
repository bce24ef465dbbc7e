"""Launching the C++ norm kernels."""

import torch
from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.add_norm.call import Grads, Norm


def slots(like: Tensor) -> int:
    return min(4 * torch.get_num_threads(), -(-like.numel() // 16384))


def _run(kernel: str, norm: Norm, like: Tensor, total: Tensor | None, rest: list[Tensor | None], *last: int) -> None:
    tensors = [None if t is None else native.unit_stride(t) for t in (total, norm.weight, *rest)]
    views = tuple(map(native.view, tensors))
    call = (*views[:2], *like.shape, norm.eps, norm.rms, native.dropout(norm.seed, norm.dropout))
    native.run(kernel, call, (*views[2:], *last))


def forward(
    x: Tensor, residual: Tensor | None, bias: Tensor | None, norm: Norm, total: Tensor | None, out: Tensor
) -> None:
    native.expect_writes(total, out)
    _run("add_norm_forward", norm, x, total, [x, residual, bias, out])


def backward(total: Tensor, norm: Norm, d_out: Tensor, grads: Grads) -> None:
    native.expect_writes(grads.total, grads.x)
    _run("add_norm_backward", norm, total, total, [d_out, *grads], slots(total))
