"""The gated linear layer in plain PyTorch: the formula, and nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.ops.hypergrid_linear.call import Call


def hypergrid_linear(call: Call) -> Tensor:
    (sequences, rows, cols), (high, wide) = call.gate.shape, call.block
    blocks = call.weight.reshape(rows, high, cols, wide)
    weights = (blocks * call.gate[:, :, None, :, None]).reshape(sequences, *call.weight.shape).to(call.x.dtype)
    if call.offsets is None:
        y = call.x.unflatten(0, (sequences, call.x.shape[0] // max(sequences, 1))) @ weights.transpose(-1, -2)
        return (y if call.bias is None else y + call.bias).flatten(0, 1)
    pieces = call.x.split(call.offsets.diff().tolist())
    return torch.cat([F.linear(x, weight, call.bias) for x, weight in zip(pieces, weights, strict=True)])
