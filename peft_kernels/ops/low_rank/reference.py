"""The low-rank update in plain PyTorch: the formula, and nothing else."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.low_rank.call import Call

ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {"none": lambda z: z, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}


def low_rank(call: Call) -> Tensor:
    hidden = ACTIVATE[call.activation](F.linear(call.x, call.down, call.down_bias))
    hidden = rng.dropped(hidden, call.seed, call.dropout)
    update = call.scale * F.linear(hidden, call.up, call.up_bias)
    residual = call.x if call.adds_x else call.residual
    return update if residual is None else residual + update
