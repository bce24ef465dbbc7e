"""Launching the C++ HyperGrid kernels."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.hypergrid_linear.call import Call, Grads


def _run(kernel: str, call: Call, rest: tuple[object, ...]) -> None:
    x, weight, gate = native.unit_stride(call.x), native.unit_stride(call.weight), call.gate.float().contiguous()
    tensors = (native.view(x), native.view(weight), native.address(gate), native.address(call.offsets))
    native.run(kernel, (*tensors, *x.shape, weight.shape[0], *gate.shape), rest)


def forward(call: Call, y: Tensor) -> None:
    bias = None if call.bias is None else native.unit_stride(call.bias)
    native.expect_writes(y)
    _run("hypergrid_forward", call, (native.view(bias), native.view(y)))


def backward(call: Call, d_y: Tensor, grads: Grads) -> None:
    d_y = native.unit_stride(d_y)
    native.expect_writes(*grads)
    _run("hypergrid_backward", call, (*map(native.view, (d_y, grads.x, grads.weight)), native.address(grads.gate)))
