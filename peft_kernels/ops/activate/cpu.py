"""Launching the C++ activation kernels."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.activate.call import ACTIVATIONS, Call


def _run(kernel: str, call: Call, *rest: Tensor | None) -> None:
    tensors = [None if t is None else native.unit_stride(t) for t in (call.x, call.up, *rest)]
    x, up, *views = map(native.view, tensors)
    options = ACTIVATIONS.index(call.activation), native.dropout(call.seed, call.dropout)
    native.run(kernel, (x, up, *call.x.shape, *options), tuple(views))


def forward(call: Call, out: Tensor) -> None:
    native.expect_writes(out)
    _run("activate_forward", call, out)


def backward(call: Call, d_out: Tensor, d_x: Tensor | None, d_up: Tensor | None) -> None:
    native.expect_writes(d_x, d_up)
    _run("activate_backward", call, d_out, d_x, d_up)
