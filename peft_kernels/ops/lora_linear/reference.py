"""LoRA in plain PyTorch: the formula, and nothing else."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.lora_linear.call import Call


def lora_linears(call: Call) -> list[Tensor]:
    outs = []
    for stream, p in enumerate(call.projections):
        x = rng.dropped(call.x.to(p.down.dtype), call.seed, p.dropout, stream)
        update = p.scale * F.linear(F.linear(x, p.down), p.up)
        base: Any = p.base if p.weight is None else F.linear(call.x, p.weight)
        outs.append((base + (update if p.bias is None else update + p.bias)).to(base.dtype))
    return outs
