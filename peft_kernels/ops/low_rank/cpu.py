"""Launching the C++ low-rank kernels."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.low_rank.call import ACTIVATIONS, Call, Grads, Saved


def _run(kernel: str, call: Call, saved: Saved, rest: tuple[object, ...]) -> None:
    tensors = [native.unit_stride(t) for t in (call.x, call.down, call.up, *saved)]
    sizes = (*call.x.shape, call.up.shape[0], call.down.shape[0], call.hidden_width)
    options = (call.scale, ACTIVATIONS.index(call.activation), native.dropout(call.seed, call.dropout))
    native.run(kernel, (*map(native.view, tensors), *sizes, *options), rest)


def forward(call: Call, out: Tensor, saved: Saved) -> None:
    call = call._replace(x=native.unit_stride(call.x))
    addends = (call.down_bias, call.up_bias, call.x if call.adds_x else call.residual)
    tensors = [None if t is None else native.unit_stride(t) for t in addends]
    native.expect_writes(out, *saved)
    _run("low_rank_forward", call, saved, (*map(native.view, tensors), native.view(out)))


def backward(call: Call, d_out: Tensor, saved: Saved, grads: Grads) -> None:
    d_out = native.unit_stride(d_out)
    native.expect_writes(*grads)
    _run("low_rank_backward", call, saved, (native.view(d_out), call.adds_x, *map(native.view, grads)))
