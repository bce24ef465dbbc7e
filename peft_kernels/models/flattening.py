"""Sequences that are flattened into one row, as `DataCollatorWithFlattening` makes them.

Under SDPA, eager and flex attention, transformers puts their borders into the mask. FlashAttention gets no such mask,
and finds them in its own arguments. Where ours replaces an attention of that kind, it has to find the same.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.ops.packing import vouch_for

TAKE_A_MASK = ("sdpa", "eager", "flex_attention")
_OFFSETS = "cu_seq_lens_q"


def may_be_flattened(arguments: Mapping[str, Any]) -> bool:
    return arguments.get(_OFFSETS) is not None or arguments.get("position_ids") is not None


def offsets(arguments: Mapping[str, Any], batch: int, length: int) -> Tensor | None:
    """int32 [N + 1] into the batch's B × S tokens, by FlashAttention's rule; None where each row is one sequence."""
    mask, positions, given = (arguments.get(name) for name in ("attention_mask", "position_ids", _OFFSETS))
    if length == 1 or (given is None and (positions is None or batch != 1)):
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.numel() == batch * length and mask.all()):
        return None  # padding, or a mask of the caller's, comes first
    if given is None:
        assert positions is not None
        starts = F.pad((positions == positions.min()).flatten()[1:], (1, 0), value=True)
        given = vouch_for(F.pad(starts.nonzero()[:, 0], (0, 1), value=length).int(), length)
    return given.int() if len(given) > batch + 1 else None


def apart(mask: Tensor | None, offsets: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The same in a bool mask, for several rows or a static cache's longer keys: the kernels' offsets take neither."""
    (batch, _, length, _), keys = q.shape, k.shape[2]
    token = torch.arange(batch * length, dtype=torch.int32, device=q.device)
    sequence = torch.bucketize(token, offsets, right=True).view(batch, 1, length)
    same = F.pad(sequence[..., None] == sequence[..., None, :], (0, keys - length))
    return same if mask is None else same & mask
