"""The model's own attention function on packed rows, one sequence at a time, where our kernel cannot take them.

On a CPU that computes and saves nothing for the padding. On a GPU the launches would cost more than they spare.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from peft_kernels.models.batch.packing import GPUS, PackedAttention
from peft_kernels.models.patch.hf_compat import Arguments

_UNREAD = ("position_ids", "cache_position", "labels", "shift_labels", "token_type_ids", "encoder_hidden_states")


def takes(rows: PackedAttention, q: Tensor, mask: object, options: Arguments) -> bool:
    """Any other tensor with several axes might have to be cut too."""
    others = (t for name, t in options.items() if name not in (*_UNREAD, "position_bias", "encoder_attention_mask"))
    if q.device.type in GPUS or any(isinstance(t, Tensor) and t.dim() > 1 for t in others):
        return False
    usual = all(t is None or (isinstance(t, Tensor) and t.dim() == 4) for t in (mask, options.get("position_bias")))
    return usual and not (rows.queries.shares or rows.queries.has_holes or rows.keys.has_holes)


def _cut(table: Tensor | None, row: int, queries: slice, keys: slice) -> Tensor | None:
    if table is None:
        return None
    return table[row % len(table), None, :, queries if table.shape[2] > 1 else slice(None), keys]


def attend(
    function: Callable[..., Any], rows: PackedAttention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
    options: Arguments,
) -> Tensor:  # fmt: skip
    """`function(q, k, v, mask, **options)` is the model's, and `mask` is for the padded batch."""
    spans, bias, results = (rows.queries.spans, rows.keys.spans), options.get("position_bias"), []
    queries, keys = ([span.stop - span.start for span in side] for side in spans)
    parts = zip(q.split(queries, 2), k.split(keys, 2), v.split(keys, 2), *spans, strict=True)
    for row, (*heads, of_queries, of_keys) in enumerate(parts):
        own = options if bias is None else options | {"position_bias": _cut(bias, row, of_queries, of_keys)}
        results.append(function(*heads, _cut(mask, row, of_queries, of_keys), **own)[0])
    return torch.cat(results, dim=1)
