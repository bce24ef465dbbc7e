"""The activation in plain PyTorch: the formula, and nothing else."""

import torch.nn.functional as F
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.activate.call import Call
from peft_kernels.ops.low_rank.reference import ACTIVATE


def activate(call: Call) -> Tensor:
    h = F.gelu(call.x, approximate="tanh") if call.activation == "gelu_tanh" else ACTIVATE[call.activation](call.x)
    return rng.dropped(h if call.up is None else h * call.up, call.seed, call.dropout)
