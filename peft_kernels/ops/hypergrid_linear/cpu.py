"""Launching the C++ HyperGrid kernels."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.hypergrid_linear.call import Call, Grads


def _fields(call: Call) -> tuple[object, ...]:
    return call.x, call.weight, call.gate.float().contiguous(), call.offsets, *call.gate.shape


def forward(call: Call, y: Tensor) -> None:
    native.run("hypergrid_forward", _fields(call), (call.bias, y))


def backward(call: Call, d_y: Tensor, grads: Grads) -> None:
    native.run("hypergrid_backward", _fields(call), (d_y, *grads))
