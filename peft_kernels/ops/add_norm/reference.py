"""The norm in plain PyTorch: the formula, and nothing else."""

import torch
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.add_norm.call import Norm


def add_norm(x: Tensor, residual: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
    total = rng.dropped(x, norm.seed, norm.dropout)
    total = total if residual is None else residual + total
    z = total.to(torch.promote_types(total.dtype, torch.float32))
    z = z if norm.rms else z - z.mean(-1, keepdim=True)
    scale = norm.weight.to(z.dtype) + norm.shift if norm.shift else norm.weight
    y = z * torch.rsqrt(z.square().mean(-1, keepdim=True) + norm.eps) * scale
    return (y if bias is None else y + bias).to(total.dtype)
