"""Launching the C++ RoPE kernels. An output may be its own input."""

from torch import Tensor

from peft_kernels.backends import native
from peft_kernels.ops.rope.call import Call


def forward(call: Call, q_out: Tensor, k_out: Tensor) -> None:
    native.run("rope_forward", call, (q_out, k_out))


def backward(call: Call, d_q_out: Tensor, d_k_out: Tensor, d_q: Tensor | None, d_k: Tensor | None) -> None:
    native.run("rope_backward", call, (d_q_out, d_k_out, d_q, d_k))
