"""The loss in plain PyTorch: the formula, and nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.ops.linear_cross_entropy.call import Call


def losses_of_logits(logits: Tensor, labels: Tensor, smoothing: float, softcap: float) -> Tensor:
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)


def linear_cross_entropy(call: Call) -> Tensor:
    return losses_of_logits(F.linear(call.x, call.weight, call.bias), call.labels, call.smoothing, call.softcap)
