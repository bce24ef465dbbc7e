"""The gathered update in plain PyTorch: the formula, and nothing else."""

import torch
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.gathered_low_rank.call import Call
from peft_kernels.ops.low_rank.call import ACTIVATIONS
from peft_kernels.ops.low_rank.reference import ACTIVATE


def _dropped(values: Tensor, seed: Tensor | None, stream: int, half_thresholds: Tensor) -> Tensor:
    if seed is None:
        return values
    token, col = (torch.arange(n, device=values.device) for n in (values.shape[:2].numel(), values.shape[2]))
    return values * (rng.draws(seed, stream, token[:, None], col).view(values.shape) >= 2 * half_thresholds)


def gathered_low_rank(call: Call) -> Tensor:
    x, ids = (
        call.x.unflatten(0, (len(call.ids), len(call.x) // max(len(call.ids), 1))),
        call.ids.long().clamp(0, len(call.table) - 1),
    )
    start, rank, activation, of_input, of_hidden = call.table.long()[ids].T[..., None, None]
    column = torch.arange(call.hidden_width, device=x.device)
    owned = (column < rank) & (ids == call.ids)[:, None, None]
    index = (start + column * owned)[:, 0].clamp(max=len(call.down) - 1)
    z = _dropped(x, call.seed, 0, of_input) @ torch.where(owned.mT, call.down[index], 0).mT
    h = z = z if call.down_bias is None else z + call.down_bias[ids, None].to(z.dtype)
    for code, name in enumerate(ACTIVATIONS):
        h = torch.where(activation == code, ACTIVATE[name](z), h)
    y = _dropped(h, call.seed, 1, of_hidden) @ torch.where(owned.mT, call.up[index], 0)
    y = (y if call.up_bias is None else y + call.up_bias[ids, None] * owned[..., :1]).flatten(0, 1)
    return y if call.residual is None else call.residual + y
