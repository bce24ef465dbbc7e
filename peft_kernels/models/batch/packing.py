"""The real tokens of a padded batch, packed into one long row, and the guard on the positions that are left out."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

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
GPUS = ("cuda",)  # types of device
FILLER_BITS = 5  # filler rows add less than one part in 2 ** FILLER_BITS


def bucket(count: int, batch: int, length: int) -> tuple[int, int]:
    """The rows that hold `count` tokens on a GPU, and a length that neither a sequence nor the filler exceeds.

    Nearby counts get the same pair, so that their layers launch the same kernels, as a CUDA graph needs.
    """
    step = 1 << max((count - 1).bit_length() - 1 - FILLER_BITS, 0)
    step = min(step, max(128, 1 << length.bit_length() - 1))  # flash attention's grid grows with each 128 of the length
    return min(count + -count % step, batch * length - 1), max(length, step)  # packed rows must not look padded


class Indices(NamedTuple):
    positions: Tensor  # [rows]: where each lies among the B × S
    offsets: Tensor  # int32 [B + 1]; the filler joins the last sequence
    with_filler: Tensor  # int32 [B + 2]; the filler, which may be empty, is a sequence of its own
    padding: Tensor  # bool [B, S]
    sources: Tensor | None  # [B × S]: each position's row, or any at the padding. Only with filler, or shared rows


class Packing:
    """T of a batch's B × S positions, in their order.

    With `fills`, copies of the first token follow them, up to a `bucket`. Nothing reads what becomes of those, and
    attention keeps them apart, so their gradient is zero in every layer.
    """

    shares = False  # whether one row stands for several positions; see `shared_packing.py`

    def __init__(self, kept: Tensor, fills: bool = False) -> None:
        """`kept` is bool [B, S], on the CPU, so that nothing here waits for a GPU."""
        self.real, flat = kept, kept.flatten()
        positions = flat.nonzero()[:, 0]
        self.count, self.fills = len(positions), fills and len(positions) < kept.numel()
        self.rows, self.longest = bucket(self.count, *kept.shape) if self.fills else (self.count, kept.shape[1])
        ends = [0, *kept.sum(1).cumsum(0).tolist(), self.rows]
        offsets = (kept.new_tensor(values, dtype=torch.int32) for values in (ends[:-2] + ends[-1:], ends))
        sources = None
        if self.fills:
            positions = torch.cat([positions, positions[:1].expand(self.rows - self.count)])
            sources = flat.cumsum(0).sub_(1).clamp_(min=0)
        self._hold(kept, Indices(positions, next(offsets), next(offsets), kept.logical_not().contiguous(), sources))
        self.unfilled: Packing | None = Packing(kept) if self.fills else None

    def _hold(self, kept: Tensor, indices: Indices) -> None:
        self.shape, self.kept, self.whole = (kept.shape[0], kept.shape[1]), kept, self.count == kept.numel()
        self.skipped, self._on = indices.padding.flatten().nonzero()[:, 0], {kept.device: indices}
        self._masks: dict[tuple[torch.device, int | None], Tensor] = {}
        self._for_heads: dict[int, Packing] = {}

    @staticmethod
    def of_columns(batch: int, length: int, count: int | None = None) -> "Packing":
        """The first `count` positions of every row, or all."""
        return _of_columns(batch, length, count or length, torch.is_inference_mode_enabled())

    @functools.cached_property
    def has_holes(self) -> bool:
        """Whether padding lies between two tokens of a row."""
        return bool((F.pad(self.real, (1, 0)).byte().diff() == 1).sum(1).gt(1).any())

    @functools.cached_property
    def pads_right(self) -> bool:
        return not (self.kept[:, 1:] > self.kept[:, :-1]).any()

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Of each row's tokens, where it has no holes."""
        starts, counts = self.kept.byte().argmax(1).tolist(), self.kept.sum(1).tolist()
        return [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]

    def for_heads(self, heads: int) -> "Packing":
        """With each row so many times."""
        if heads not in self._for_heads:
            self._for_heads[heads] = Packing(self.kept.repeat_interleave(heads, 0))
        return self._for_heads[heads]

    def on(self, device: torch.device) -> Indices:
        if (found := self._on.get(device)) is None:
            copies: Any = [t if t is None else t.to(device, non_blocking=True) for t in self._on[self.kept.device]]
            found = self._on[device] = Indices(*copies)
            for offsets in (found.offsets, found.with_filler):
                vouch_for(offsets, self.rows)
        return found

    def offsets(self, device: torch.device) -> Tensor:
        return self.on(device).offsets

    def mask(self, device: torch.device, window: int | None = None) -> Tensor:
        """[B, 1, 1, S], true at the tokens. With a `window`, which is 0 for any length, the causal [B, 1, S, S]."""
        if (device, window) not in self._masks:
            if window is None:
                real = ~self.on(device).padding if self.real is self.kept else self.real.to(device, non_blocking=True)
                self._masks[device, window] = real[:, None, None]
            else:
                length = self.shape[1]
                band = torch.ones(length, length, dtype=torch.bool, device=device).tril_().triu_(1 - (window or length))
                self._masks[device, window] = self.mask(device) & band
        return self._masks[device, window]

    def is_padded(self, states: Tensor) -> bool:
        return states.shape[:2] == self.shape

    def pack(self, states: Tensor) -> Tensor:
        """[B or 1, S, ...] to [1, rows, ...]."""
        if len(states) != self.shape[0]:
            states = states.expand(self.shape[0], *states.shape[1:])
        rows = states.flatten(0, 1)
        return (rows if self.whole else rows.index_select(0, self.on(states.device).positions)).unsqueeze(0)

    def pad(self, states: Tensor) -> Tensor:
        """The way back, with zeros between."""
        rows, own = states.squeeze(0), self.on(states.device)
        if own.sources is not None:
            rows = rows.index_select(0, own.sources)
            rows = rows.masked_fill_(own.padding.view(-1, *[1] * (rows.dim() - 1)), 0) if len(self.skipped) else rows
        elif not self.whole:  # unlike index_copy, this keeps nothing but the index for backward
            rows = rows.new_zeros(self.kept.numel(), *rows.shape[1:]).index_put_((own.positions,), rows)
        return rows.unflatten(0, self.shape)

    def zeroed(self, states: Tensor) -> Tensor:
        """[B, S, width], with zeros at the padding."""
        return states.masked_fill(self.on(states.device).padding[..., None], 0)

    def pack_heads(self, heads: Tensor) -> Tensor:
        return self.pack(heads.transpose(1, 2)).transpose(1, 2)

    def pad_heads(self, heads: Tensor) -> Tensor:
        return self.pad(heads.transpose(1, 2)).transpose(1, 2)

    def guard(self, states: Tensor, state: ModelState) -> Tensor:
        """A gradient at a position that was not computed shows that a loss read it."""
        if states.requires_grad and len(self.skipped):
            states.register_hook(functools.partial(_check_gradient, self.skipped, state))
        return states


@functools.lru_cache(maxsize=64)
def _of_columns(batch: int, length: int, count: int, inference_mode: bool) -> Packing:
    """What was made in inference mode cannot be saved for backward."""
    return Packing((torch.arange(length, device="cpu") < count).expand(batch, -1))


def _check_gradient(skipped: Tensor, state: ModelState, grad: Tensor | None) -> None:
    if grad is not None:  # NaN, as from a scaled loss that overflowed, does not count
        rows = grad.detach().flatten(0, 1).index_select(0, skipped.to(grad.device, non_blocking=True))
        if grad.device.type not in CHECKED_AT_ONCE:
            read, before = torch.linalg.vector_norm(rows, math.inf), state.padding_read
            state.padding_read = read if before is None else torch.fmax(read, before.to(read.device))
        elif rows.abs_().amax() > 0:
            raise RuntimeError(PADDING_WAS_READ)


class Unpadding(NamedTuple):
    """What one call of a model leaves out."""

    packings: tuple[Packing | None, ...]  # for each stack; None where it keeps its padding
    encoded: Packing | None  # of the first stack's result, which has lost its prompt and has all rows
    last: tuple[nn.Module, ...]  # each stack's last layer
    first_tokens: bool  # whether the last layer computes nothing else
    hidden_states: bool  # whether they are returned, so that each layer's result gets its shape back
    firsts: Packing | None = None  # of the first tokens, where the call's mask told their number
    in_place: tuple[int, ...] = ()  # stacks with too little padding to pack; it is set to zero in their results alone
    by_module: bool = False  # whether the layers keep their shape, and only their token-wise modules run packed

    def of_layers(self, stack: int) -> Packing | None:
        return None if self.by_module or stack in self.in_place else self.packings[stack]

    def of_modules(self, stack: int, of_encoder: bool = False) -> Packing | None:
        """For those that read this stack's tokens, or the encoder's result."""
        if not self.by_module or (0 if of_encoder else stack) in self.in_place:
            return None
        return self.encoded if of_encoder else self.packings[stack]

    def of_attention(self, stack: int, kind: str) -> "PackedAttention | None":
        """For one whose module sees padded rows."""
        queries, keys = self.of_modules(stack), self.of_modules(stack, kind == "cross")
        return None if queries is None or keys is None else PackedAttention(queries, keys)

    @property
    def output(self) -> Packing | None:
        """Of what the head reads."""
        packing = self.packings[-1] if len(self.packings) > 1 else self.encoded
        return packing and (packing.unfilled or packing)


class PackedAttention(NamedTuple):
    """An attention whose module sees packed rows."""

    queries: Packing
    keys: Packing
    keep: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None  # puts padded keys and values in the cache
    keys_and_values: tuple[Tensor, Tensor] | None = None  # [1, T, width], where the module saw the queries' rows alone

    def offsets(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Of the queries' sequences and of the keys'. Filler sees filler, or nothing."""
        queries, keys = self.queries.on(device), self.keys.on(device)
        if self.queries.fills or self.keys.fills:
            return queries.with_filler, keys.with_filler
        return queries.offsets, keys.offsets

    def all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        if self.keys_and_values is None:
            return k, v
        return tuple(t.unflatten(-1, (k.shape[1], -1)).transpose(1, 2) for t in self.keys_and_values)

    def padded_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self.keys.pad_heads(k), self.keys.pad_heads(v)
        return (k, v) if self.keep is None else self.keep(k, v)
