"""Launching the C++ LoRA kernels."""

from collections.abc import Sequence

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.lora_linear.call import Call, Grads, hidden_width


def _projections(call: Call, owns: Sequence[tuple[Tensor | None, ...]]) -> list[tuple[object, ...]]:
    """`owns` has each projection's tensors that only one kernel takes."""
    return [
        (p.down, p.up, hidden_width(p), p.scale, (call.seed if p.dropout else None, p.dropout), own)
        for p, own in zip(call.projections, owns, strict=True)
    ]


def forward(call: Call, outs: Sequence[Tensor], hidden: Tensor) -> None:
    owns = [(out, p.bias, p.base) for p, out in zip(call.projections, outs, strict=True)]
    native.run("lora_forward", (call.x, hidden), _projections(call, owns))


def backward(
    call: Call, hidden: Tensor, grads: Sequence[Grads], d_x: Tensor | None, addend: Tensor | None = None
) -> None:
    """`d_x` is the updates' gradient plus `addend`, which may be `d_x` itself."""
    native.run("lora_backward", (call.x, hidden, d_x, addend), _projections(call, grads))
