"""The real tokens of a padded batch, packed into one long row, and the guard on the positions that are left out."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peft_kernels.models.patch.state import ModelState
from peft_kernels.ops.packing import vouch_for

PADDING_WAS_READ = (
    "a loss reads positions that are padding, or that the last layer skipped, and they hold zeros; "
    "mask them in the loss, or pass unpad=False to pk.fuse, pk.adapt or pk.load"
)
CHECKED_AT_ONCE = ("cpu",)  # on any other device the host would have to wait, so the next call raises


class Packing:
    """T of a batch's B × S positions, in their order."""

    def __init__(self, kept: Tensor) -> None:
        """`kept` is bool [B, S], on the CPU, so that nothing here waits for a GPU."""
        self.shape, self.kept = (kept.shape[0], kept.shape[1]), kept
        index = kept.flatten().nonzero()[:, 0]
        self.count, self.whole = len(index), len(index) == kept.numel()
        self._on = {index.device: (index, F.pad(kept.sum(1).cumsum(0), (1, 0)).int())}
        self.skipped = kept.flatten().logical_not().nonzero()[:, 0]

    @classmethod
    def of_columns(cls, batch: int, length: int, count: int | None = None) -> "Packing":
        """The first `count` positions of every row, or all."""
        return cls((torch.arange(length, device="cpu") < (count or length)).expand(batch, -1))

    def _tensors(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._on:
            index, offsets = (tensor.to(device, non_blocking=True) for tensor in next(iter(self._on.values())))
            self._on[device] = index, vouch_for(offsets, self.count)
        return self._on[device]

    def offsets(self, device: torch.device) -> Tensor:
        return self._tensors(device)[1]

    def is_padded(self, states: Tensor) -> bool:
        return states.shape[:2] == self.shape

    def pack(self, states: Tensor) -> Tensor:
        """[B or 1, S, ...] to [1, T, ...]."""
        rows = states.expand(self.shape[0], *states.shape[1:]).flatten(0, 1)
        return (rows if self.whole else rows.index_select(0, self._tensors(states.device)[0]))[None]

    def pad(self, states: Tensor) -> Tensor:
        """The way back, with zeros between."""
        rows = states[0]
        if not self.whole:  # unlike index_copy, this keeps nothing but the index for backward
            zeros = rows.new_zeros(self.kept.numel(), *rows.shape[1:])
            rows = zeros.index_put_((self._tensors(states.device)[0],), rows)
        return rows.unflatten(0, self.shape)

    def pad_heads(self, heads: Tensor) -> Tensor:
        return self.pad(heads.transpose(1, 2)).transpose(1, 2)

    def guard(self, states: Tensor, state: ModelState) -> Tensor:
        """A gradient at a position that was not computed shows that a loss read it."""
        if states.requires_grad and not self.whole:
            states.register_hook(functools.partial(_check_gradient, self.skipped, state))
        return states


def _check_gradient(skipped: Tensor, state: ModelState, grad: Tensor | None) -> None:
    if grad is not None:  # NaN, as from a scaled loss that overflowed, does not count
        read = grad.detach().flatten(0, 1).index_select(0, skipped.to(grad.device, non_blocking=True)).abs_().amax() > 0
        if grad.device.type not in CHECKED_AT_ONCE:
            state.padding_read = read if state.padding_read is None else read | state.padding_read.to(read.device)
        elif read:
            raise RuntimeError(PADDING_WAS_READ)


class Unpadding(NamedTuple):
    """What one call of a model leaves out."""

    packings: tuple[Packing | None, ...]  # for each stack; None where it keeps its padding
    encoded: Packing | None  # of the encoder's result, which has lost its prompt
    last: tuple[nn.Module, ...]  # each stack's last layer
    first_tokens: bool  # whether the last layer computes nothing else
    hidden_states: bool  # whether they are returned, so that each layer's result gets its shape back

    @property
    def output(self) -> Packing | None:
        """Of what the head reads."""
        return self.packings[-1] if len(self.packings) > 1 else self.encoded


class PackedAttention(NamedTuple):
    """An attention whose module sees packed rows."""

    queries: Packing
    keys: Packing
    keep: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # puts padded keys and values in the cache
    keys_and_values: tuple[Tensor, Tensor] | None = None  # [1, T, width], where the module saw the queries' rows alone

    def all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        if self.keys_and_values is None:
            return k, v
        return tuple(t.unflatten(-1, (k.shape[1], -1)).transpose(1, 2) for t in self.keys_and_values)

    def padded_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self.keys.pad_heads(k), self.keys.pad_heads(v)
        return (k, v) if self.keep is None else self.keep(k, v)
