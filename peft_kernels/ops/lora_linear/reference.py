"""LoRA in plain PyTorch: the formula, and nothing else."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.lora_linear.call import Call


def lora_linears(call: Call) -> list[Tensor]:
    outs = []
    for stream, p in enumerate(call.projections):
        x = call.x.to(p.down.dtype)
        if call.seed is not None and p.dropout:
            row, col = (torch.arange(n, device=x.device) for n in x.shape)
            x = x * rng.keep_mask(call.seed, p.dropout, stream, row[:, None], col) / (1 - p.dropout)
        update = p.scale * F.linear(F.linear(x, p.down), p.up)
        base: Any = p.base if p.weight is None else F.linear(call.x, p.weight)
        outs.append((base + (update if p.bias is None else update + p.bias)).to(base.dtype))
    return outs
