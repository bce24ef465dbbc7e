"""Launching the C++ LoRA kernels."""

from collections.abc import Sequence

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.lora_linear.call import Call, Grads


def _run(kernel: str, call: Call, hidden: Tensor, own: Sequence[Sequence[Tensor | None]], *rest: object) -> None:
    """`own` has each projection's tensors that only this kernel takes."""
    x, parts, alive = native.unit_stride(call.x), [], []
    for p, columns, others in zip(call.projections, call.split(hidden), own, strict=True):
        tensors = [None if t is None else native.unit_stride(t) for t in (p.down, p.up, columns, *others)]
        alive.append(tensors)
        dropout = native.dropout(call.seed if p.dropout else None, p.dropout)
        views = tuple(map(native.view, tensors))
        parts.append(((*views[:3], *p.up.shape, columns.shape[1], p.scale, dropout), views[3:]))
    native.run(kernel, (native.view(x), *x.shape, *rest), parts)


def forward(call: Call, outs: Sequence[Tensor], hidden: Tensor) -> None:
    native.expect_writes(*outs)
    own = [(out, p.bias, p.base) for p, out in zip(call.projections, outs, strict=True)]
    _run("lora_forward", call, hidden, own)


def backward(call: Call, hidden: Tensor, grads: Sequence[Grads], d_x: Tensor | None) -> None:
    native.expect_writes(d_x)
    _run("lora_backward", call, hidden, grads, native.view(d_x))
