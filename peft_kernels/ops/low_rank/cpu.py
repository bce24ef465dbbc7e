"""Launching the C++ low-rank kernels."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.low_rank.call import ACTIVATIONS, Call, Grads, Saved


def _fields(call: Call, saved: Saved) -> tuple[object, ...]:
    return call.x, call.down, call.up, *saved, call.scale, ACTIVATIONS.index(call.activation), (call.seed, call.dropout)


def forward(call: Call, out: Tensor, saved: Saved) -> None:
    residual = call.x if call.adds_x else call.residual
    native.run("low_rank_forward", _fields(call, saved), (call.down_bias, call.up_bias, residual, out))


def backward(call: Call, d_out: Tensor, saved: Saved, grads: Grads) -> None:
    native.run("low_rank_backward", _fields(call, saved), (d_out, call.adds_x, *grads))
