"""Where the sequences of a batch begin, read from what the model was called with."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel

from peft_kernels.models.patch.hf_compat import CACHE_NAMES, Arguments
from peft_kernels.ops.packing import vouch_for

_TOKENS, _SIGNALS = ("input_ids", "inputs_embeds", "hidden_states"), ("pixel_values", "input_features", "input_values")
_UNSEEN = -1000.0  # an additive mask this low leaves a key no weight; BERT's own code used -10000


class Sequences(NamedTuple):
    """N sequences that cover a batch's B × S tokens. By default each row is one, and begins at its first column."""

    first: Tensor | None = None  # [N]: each one's first real token, counted through the whole batch
    offsets: Tensor | None = None  # [N + 1], where they are not the rows
    last: Tensor | None = None  # [B]: each row's last sequence, where they are not the rows
    begun: Tensor | None = None  # [B]: whether a real token of the row lies in the cache; None without a mask

    def at_first(self, states: Tensor) -> Tensor:
        return states[:, 0] if self.first is None else states.flatten(0, 1)[self.first.to(states.device)]


def cache_in(arguments: Arguments) -> Cache | None:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def reads_more_than_text(model: PreTrainedModel) -> bool:
    return not {"vision_config", "audio_config"}.isdisjoint(model.config.sub_configs)


def batch_size(arguments: Arguments) -> int | None:
    found = (arguments.get(name) for name in ("inputs", *_TOKENS, *_SIGNALS, "decoder_input_ids"))
    return next((len(value) for value in found if isinstance(value, Tensor)), None)


def tokens_shape(arguments: Arguments, masked: bool = False) -> tuple[int, int]:
    """B and S of a stack's call. Images and sound count as one token, or with `masked` as their mask says."""
    mask = arguments.get("attention_mask") if masked else None
    states = (name for name, value in arguments.items() if isinstance(value, Tensor) and value.dim() == 3)
    name = next((name for name in (*_TOKENS, *_SIGNALS, *states) if arguments.get(name) is not None), None)
    if name is None:
        raise ValueError(f"the call has none of {', '.join((*_TOKENS, *_SIGNALS))}")
    batch, length = arguments[name].shape[:2]
    return batch, length if name not in _SIGNALS else 1 if mask is None else mask.shape[-1]


def visible(mask: Tensor) -> Tensor:
    """Of a 4-D mask, bool or additive."""
    return mask > _UNSEEN if mask.is_floating_point() else mask.bool()


def real_tokens(mask: Tensor) -> Tensor:
    """[B or 1, keys], from a 2-D or a 4-D mask."""
    return mask.bool() if mask.dim() == 2 else visible(mask[:, 0]).any(1)


def _check_mask(mask: Tensor | None) -> None:
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() in (2, 4)):
        kind = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise ValueError(f"attention_mask {kind}; sequences are found in a 2-D or a 4-D tensor")


def _packed_starts(mask: Tensor | None, positions: Tensor | None, batch: int, length: int) -> Tensor | None:
    """[B, S], true at each sequence's first real token; None unless some row holds several."""
    if length == 1:
        return None
    if mask is None and positions is not None:  # transformers' rule
        starts = F.pad(positions.diff(dim=-1) != 1, (1, 0), value=True)
    elif mask is not None and mask.dim() == 4 and mask.shape[2] > 1:  # a first token sees itself and nothing earlier
        sees = visible(mask[:, 0, :, :length])
        starts = sees.diagonal(dim1=1, dim2=2) & ~sees.tril(-1).any(-1)
    else:
        return None
    return starts.expand(batch, length) if bool((starts.sum(-1) > 1).any()) else None


def is_packed(mask: Tensor | None, positions: Tensor | None, batch: int, length: int) -> bool:
    _check_mask(mask)
    return _packed_starts(mask, positions, batch, length) is not None


def _cut_at(starts: Tensor) -> Sequences:
    first = starts.flatten().nonzero()[:, 0]
    return Sequences(first, F.pad(first, (0, 1), value=starts.numel()).int(), starts.sum(-1).cumsum(0) - 1)


def of_tasks(mask: Tensor | None, positions: Tensor | None, batch: int, length: int, count: int) -> Sequences:
    """For `count` task ids: one for each row, or for each packed sequence."""
    if count == batch:
        return Sequences()
    _check_mask(mask)
    found = "rows", batch
    if (starts := _packed_starts(mask, positions, batch, length)) is not None:
        starts = starts & (starts.cumsum(-1) > 1)  # padding on the left goes with the row's first sequence
        sequences = _cut_at(F.pad(starts[:, 1:], (1, 0), value=True))
        found = "packed sequences", int(starts.sum()) + batch
        if found[1] == count:
            return sequences
    raise ValueError(
        f"task_ids has {count} entries, but the batch has {found[1]} {found[0]}; to pack sequences, give a 4-D mask, "
        "or give a decoder position_ids with no mask and use_cache=False"
    )


def of_first_tokens(mask: Tensor | None, batch: int, length: int, causal: bool, past: Tensor | int | None) -> Sequences:
    """`past` counts the tokens in the cache, where the call goes on from one."""
    _check_mask(mask)
    if past is None and (starts := _packed_starts(mask, None, batch, length)) is not None:
        return _cut_at(F.pad(starts[:, 1:], (1, 0), value=True))
    if mask is None:
        return Sequences()
    real = real_tokens(mask).expand(batch, -1)
    column = real.byte().argmax(-1) - (0 if past is None else past)
    begun, rows = real.any(-1) & (column < 0), torch.arange(batch, device=mask.device)
    first = rows * length + column.clamp(0, length - 1)
    if not causal or length == 1:
        return Sequences(first, begun=begun)
    # Padding on the left is a sequence of its own, so that not even it depends on a later token.
    first = torch.stack([rows * length, first], dim=1).flatten()
    return Sequences(first, F.pad(first, (0, 1), value=batch * length).int(), 2 * rows + 1, begun)


def flattened_offsets(arguments: Arguments) -> Tensor | None:
    """Of sequences that share a row, as `DataCollatorWithFlattening` makes them, by FlashAttention's rule.

    int32 [N + 1] into the batch's B × S tokens. For the other implementations, transformers puts them into the mask.
    """
    mask, positions, given = (arguments.get(name) for name in ("attention_mask", "position_ids", "cu_seq_lens_q"))
    if given is None and positions is None:
        return None
    batch, length = tokens_shape(arguments)
    if length == 1 or (given is None and batch != 1):
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.numel() == batch * length and mask.all()):
        return None  # padding, or a mask of the caller's, comes first
    if given is None and positions is not None:
        starts = F.pad((positions == positions.min()).flatten()[1:], (1, 0), value=True)
        given = vouch_for(F.pad(starts.nonzero()[:, 0], (0, 1), value=length).int(), length)
    if given is None or len(given) <= batch + 1:
        return None
    if (cache := cache_in(arguments)) is not None and cache.get_seq_length() > 0:
        raise ValueError("the row holds several sequences, which cannot go on from one cache; give each its own row")
    return given.int()


def apart(mask: Tensor | None, offsets: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The same in a bool mask, for several rows or a static cache's longer keys: the kernels' offsets take neither."""
    (batch, _, length, _), keys = q.shape, k.shape[2]
    token = torch.arange(batch * length, dtype=torch.int32, device=q.device)
    sequence = torch.bucketize(token, offsets, right=True).view(batch, 1, length)
    same = F.pad(sequence[..., None] == sequence[..., None, :], (0, keys - length))
    return same if mask is None else same & mask
