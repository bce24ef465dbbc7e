"""Launching the C++ gathered kernels."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.gathered_low_rank.call import Call, Pass


def _run(kernel: str, call: Call, *rest: object) -> None:
    sequences = call.ids.shape[0]
    sizes = sequences, call.x.shape[0] // sequences, call.table.shape[0], call.hidden_width
    native.run(
        kernel, (native.address(call.ids), native.address(call.table), *sizes, native.dropout(call.seed, 0)), rest
    )


def through(call: Call, p: Pass) -> None:
    extras = (None, None) if p.backward else (call.up_bias, call.residual)
    tensors = [None if t is None else native.unit_stride(t) for t in (*p[:4], *extras)]
    thin = map(native.address, (p.preact, p.hidden, call.down_bias))
    native.expect_writes(p.to)
    _run("gathered_through", call, *map(native.view, tensors), *thin, p.first.shape[1], p.second.shape[1], p.backward)


def weight_grad(call: Call, thin: Tensor, wide: Tensor, grad: Tensor, drops: bool) -> None:
    wide = native.unit_stride(wide)
    _run("gathered_weight_grad", call, native.address(thin), native.view(wide), native.view(grad), grad.shape[1], drops)
