"""Several adapters of one layer, laid end to end for the kernels to gather from."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.backends import rng
from peft_kernels.ops.arguments import FLOATS, check_number, check_rate, check_shape, check_tensor, constant
from peft_kernels.ops.low_rank.api import check_activation
from peft_kernels.ops.low_rank.call import ACTIVATIONS


class Update(NamedTuple):
    """`scale * (drop(f(drop(x) down^T + down_bias)) up^T + up_bias)`: a LoRA's, or a bottleneck adapter's."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float | Tensor = 1.0
    activation: str | None = None
    down_bias: Tensor | None = None
    up_bias: Tensor | None = None
    dropout: float = 0.0  # of the activations
    input_dropout: float = 0.0


def _check(update: Update, first: Update) -> None:
    if not isinstance(update, Update):
        raise TypeError(f"each of updates must be an Update or None, not {type(update).__name__}")
    check_tensor("down", first.down, None, FLOATS)
    for name, tensor in zip(update._fields, update, strict=True):
        if name in ("down", "up") or isinstance(tensor, Tensor):
            check_tensor(name, tensor, first.down.device, FLOATS)
    check_shape("down", update.down, "rank, in", None, first.down.shape[-1])
    check_shape("up", update.up, "out, rank", len(first.up), len(update.down))
    if 0 in (*update.down.shape, *update.up.shape):
        raise ValueError(
            f"down and up have shapes {list(update.down.shape)} and {list(update.up.shape)}; neither may be empty"
        )
    for name, bias, size in (
        ("down_bias", update.down_bias, len(update.down)),
        ("up_bias", update.up_bias, len(update.up)),
    ):
        if bias is not None:
            check_shape(name, bias, "rank" if name == "down_bias" else "out", size)
    if not isinstance(update.scale, Tensor):
        check_number("scale", update.scale)
    elif update.scale.numel() != 1:
        raise ValueError(f"scale has shape {list(update.scale.shape)}; it must hold one value")
    check_activation(update.activation)
    check_rate("dropout", update.dropout)
    check_rate("input_dropout", update.input_dropout)


def _stacked(vectors: list[Tensor | None], width: int, dtype: torch.dtype) -> Tensor | None:
    if (some := next((vector for vector in vectors if vector is not None), None)) is None:
        return None
    rows = [some.new_zeros(width) if v is None else F.pad(v, (0, width - len(v))) for v in vectors]
    return torch.stack(rows).to(dtype)


def _segment(update: Update | None, start: int) -> tuple[int, ...]:
    """As in csrc/cpu/api.h."""
    if update is None:
        return start, 0, 0, 0, 0
    thresholds = rng.half_threshold(update.input_dropout), rng.half_threshold(update.dropout)
    return start, len(update.down), ACTIVATIONS.index(update.activation or "none"), *thresholds


class Bank:
    """A copy of the updates' weights in `dtype`, through which gradients flow back. Ranks may differ.

    A None stands for an adapter that adds nothing here. Scales and dropout's factors are folded into the weights.
    """

    def __init__(self, updates: Sequence[Update | None], dtype: torch.dtype) -> None:
        present = [update for update in updates if update is not None]
        if not present:
            raise ValueError("updates must hold at least one Update")
        for update in present:
            _check(update, present[0])
        ranks = [0 if u is None else len(u.down) for u in updates]
        self.rank, self.drops = max(ranks), any(u.dropout or u.input_dropout for u in present)
        self.down = torch.cat([u.down / (1 - u.input_dropout) if u.input_dropout else u.down for u in present]).to(
            dtype
        )
        self.up = torch.cat([u.up.T * (u.scale / (1 - u.dropout)) for u in present]).to(dtype).contiguous()  # [R, out]
        wide = torch.promote_types(dtype, torch.float32)
        self.down_bias = _stacked([u and u.down_bias for u in updates], hidden_width(self.rank), wide)
        scaled = [None if u is None or u.up_bias is None else u.up_bias * u.scale for u in updates]
        self.up_bias = _stacked(scaled, self.up.shape[1], dtype)
        rows = tuple(map(_segment, updates, itertools.accumulate([0, *ranks])))
        self.table = constant(rows, self.down.device)


def hidden_width(rank: int) -> int:
    """Whole vectors on every backend."""
    return (rank + 15) // 16 * 16
