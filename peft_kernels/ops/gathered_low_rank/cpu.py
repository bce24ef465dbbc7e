"""Launching the C++ gathered kernels."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.gathered_low_rank.call import Call, Pass


def _fields(call: Call) -> tuple[object, ...]:
    sequences = call.ids.shape[0]
    sizes = sequences, call.x.shape[0] // sequences, call.table.shape[0], call.hidden_width
    return call.ids, call.table, *sizes, (call.seed, 0.0)


def through(call: Call, p: Pass) -> None:
    addends = (None, None) if p.backward else (call.up_bias, call.residual)
    native.run("gathered_through", _fields(call), (*p, call.down_bias, *addends))


def weight_grad(call: Call, thin: Tensor, wide: Tensor, grad: Tensor, drops: bool) -> None:
    native.run("gathered_weight_grad", _fields(call), (thin, wide, grad, drops))
