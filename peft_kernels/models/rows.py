"""The rows of a padded batch that a pass computes, packed into one long sequence, and attention over them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.ops.packing import vouch_for

ROWS_KEYWORD = "peft_kernels_rows"  # for an attention's call: its `Attending`


class Packing:
    """T of a batch's B × S positions, in their order."""

    def __init__(self, kept: Tensor) -> None:
        """`kept` is bool [B, S], on the CPU, so that nothing here waits for a GPU."""
        self.shape, self.kept = (kept.shape[0], kept.shape[1]), kept
        index = kept.flatten().nonzero()[:, 0]
        self.count, self.whole = len(index), len(index) == kept.numel()
        self._on = {index.device: (index, F.pad(kept.sum(1).cumsum(0), (1, 0)).int())}

    @classmethod
    def of_columns(cls, batch: int, length: int, count: int) -> "Packing":
        """The first `count` positions of every row."""
        return cls((torch.arange(length, device="cpu") < count).expand(batch, -1))

    def _tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._on:
            index, offsets = (tensor.to(device, non_blocking=True) for tensor in next(iter(self._on.values())))
            self._on[device] = index, vouch_for(offsets, self.count)
        return self._on[device]

    def index(self, device: torch.device) -> Tensor:
        return self._tensors(device)[0]

    def offsets(self, device: torch.device) -> Tensor:
        return self._tensors(device)[1]

    def is_padded(self, states: Tensor) -> bool:
        return states.shape[:2] == self.shape

    def pack(self, states: Tensor) -> Tensor:
        """[B or 1, S, ...] to [1, T, ...]."""
        rows = states.expand(self.shape[0], *states.shape[1:]).flatten(0, 1)
        return (rows if self.whole else rows.index_select(0, self.index(states.device)))[None]

    def pad(self, states: Tensor) -> Tensor:
        """The way back, with zeros between."""
        rows = states[0]
        if not self.whole:  # unlike index_copy, this keeps nothing but the index for backward
            zeros = rows.new_zeros(self.kept.numel(), *rows.shape[1:])
            rows = zeros.index_put_((self.index(states.device),), rows)
        return rows.unflatten(0, self.shape)


def _by_heads(change: Callable[[Tensor], Tensor], heads: Tensor) -> Tensor:
    return change(heads.transpose(1, 2)).transpose(1, 2)


class Attending(NamedTuple):
    """An attention whose module sees packed rows."""

    queries: Packing
    keys: Packing
    plain: bool  # whether the mask holds nothing but padding and causality
    keep: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # puts padded keys and values in the cache
    keys_and_values: tuple[Tensor, Tensor] | None = None  # [1, T, width], where the module saw the queries' rows alone

    def attend(
        self, function: Callable[..., Any], kernel: bool, module: Any, q: Tensor, k: Tensor, v: Tensor,
        mask: Tensor | None, options: dict[str, Any],
    ) -> tuple[Tensor, None]:  # fmt: skip
        """With `kernel`, `function` takes offsets. Else, or under a window or a bias, it alone sees the padding."""
        if self.keys_and_values is not None:
            k, v = (t.unflatten(-1, (k.shape[1], -1)).transpose(1, 2) for t in self.keys_and_values)
        direct = kernel and self.plain and options.get("position_bias") is None
        if self.keep is not None or not direct:
            padded = _by_heads(self.keys.pad, k), _by_heads(self.keys.pad, v)
            padded = padded if self.keep is None else self.keep(*padded)
            if not direct or padded[0].shape[2] != self.keys.shape[1]:  # the cache held a prefix
                out, _ = function(module, _by_heads(self.queries.pad, q), *padded, mask, **options)
                return self.queries.pack(out), None
        offsets = self.queries.offsets(q.device), self.keys.offsets(q.device)
        return function(module, q, k, v, None, offsets=offsets, **options)
