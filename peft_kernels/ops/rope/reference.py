"""RoPE in plain PyTorch: the formula, and nothing else."""

import torch
from torch import Tensor

from peft_kernels.ops.rope.call import Call


def _rotated(x: Tensor, weight: Tensor | None, call: Call) -> Tensor:
    z = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(1, (-1, call.size))
    if weight is not None:
        z = z * torch.rsqrt(z.square().mean(-1, keepdim=True) + call.eps) * (call.shift + weight.to(z.dtype))
    position = torch.arange(x.shape[0], device=x.device) % max(call.cos.shape[0], 1)
    first, second = z.chunk(2, -1)
    y = z * call.cos[position, None] + torch.cat([-second, first], -1) * call.sin[position, None]
    return y.flatten(1).to(x.dtype)


def rope(call: Call) -> tuple[Tensor, Tensor]:
    return _rotated(call.q, call.q_weight, call), _rotated(call.k, call.k_weight, call)
