"""Launching the C++ activation kernels."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.activate.call import ACTIVATIONS, Call


def _fields(call: Call) -> tuple[object, ...]:
    return call.x, call.up, ACTIVATIONS.index(call.activation), (call.seed, call.dropout)


def forward(call: Call, out: Tensor) -> None:
    native.run("activate_forward", _fields(call), (out,))


def backward(call: Call, d_out: Tensor, d_x: Tensor | None, d_up: Tensor | None) -> None:
    native.run("activate_backward", _fields(call), (d_out, d_x, d_up))
