"""Launching the C++ kernels that go between the loss's matmuls."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.linear_cross_entropy.call import Call, Chunk, Running


def _fields(call: Call) -> tuple[object, ...]:
    return call.labels, call.x.shape[0], call.weight.shape[0], call.smoothing, call.softcap


def forward(call: Call, chunk: Chunk, running: Running, cap_slopes: Tensor | None) -> None:
    """`cap_slopes`, of the logits' shape, gets the cap's slopes over LIFT."""
    native.run("cross_entropy_forward", _fields(call), chunk, running, (cap_slopes,))


def finish(call: Call, running: Running, summed: Tensor | None, losses: Tensor, lse: Tensor) -> None:
    """`summed` is the sum of the weight's rows, for smoothing: float32 [in], or under a cap [rows, in]."""
    weight = None if running.mean is None else call.weight
    native.run("cross_entropy_finish", _fields(call), running, (weight, summed, losses, lse))


def backward(call: Call, chunk: Chunk, lse: Tensor, d_losses: Tensor) -> None:
    native.run("cross_entropy_backward", _fields(call), chunk, (lse, d_losses))
