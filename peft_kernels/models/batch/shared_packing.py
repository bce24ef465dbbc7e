"""The distinct tokens of a batch whose rows begin alike, packed into one long row."""

import functools
import itertools
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peft_kernels.models.batch.packing import Indices, Packing, bucket
from peft_kernels.models.batch.prompt_tree import PromptTree
from peft_kernels.models.patch import torch_compat
from peft_kernels.ops import packing as offsets_of_ops
from peft_kernels.ops.prefix_attention import shared_keys

STATES_WERE_DIFFERENTIATED = (
    "the gradient of a hidden state is asked for, but rows share their prompts, and one of them gets the sum for all; "
    "call model.eval(), or pass share_prompts=False to pk.fuse, pk.adapt or pk.load"
)


class Sequences(NamedTuple):
    """As attention takes them. The last one is the filler, which may be empty."""

    queries: Tensor
    keys: Tensor
    shared_lengths: Tensor
    owners: Tensor  # each one's row of the batch


class SharedPacking(Packing):
    """Each row's own tokens, in the tree's order. `pack` takes a shared token from the first row that has it, and `pad`
    gives it to all, so that its gradient is the sum over them.

    Padded positions that something reads come after the tokens, each as a sequence without keys.
    """

    shares = True

    def __init__(self, real: Tensor, kept: Tensor, tree: PromptTree, fills: bool = False) -> None:
        """`real` and `kept` are bool [B, S] on the CPU: the tokens, and with them the padding that is computed."""
        self.real, self.tree, (batch, length) = real, tree, real.shape
        sources, own, before, ends = np.zeros(real.numel(), np.int64), [], np.zeros(0, np.int64), [0]
        by_row = np.split(np.flatnonzero(real.numpy()), real.numpy().sum(1).cumsum()[:-1])
        for row, shared in zip(*tree, strict=True):
            own.append(by_row[row][shared:])
            ends.append(ends[-1] + len(own[-1]))
            before = sources[by_row[row]] = np.concatenate([before[:shared], np.arange(*ends[-2:])])
        padding, tokens = np.flatnonzero((kept & ~real).numpy()), ends[-1]
        sources[padding] = tokens + np.arange(len(padding))
        self.owners: list[int] = [*tree.rows, *(padding // length).tolist()]
        self.count, self.fills = tokens + len(padding), fills
        self.rows, self.longest = bucket(self.count, batch, length) if fills else (self.count, length)
        self._key_ends = [*ends, *[tokens] * len(padding), self.rows]
        ends = [*ends, *range(tokens + 1, self.count + 1), self.rows]
        positions = np.concatenate([*own, padding, own[0][:1].repeat(self.rows - self.count)])
        offsets = (kept.new_tensor(values, dtype=torch.int32) for values in (ends[:-2] + ends[-1:], ends))
        self._hold(
            kept, Indices(torch.from_numpy(positions), next(offsets), next(offsets), ~kept, torch.from_numpy(sources))
        )
        self.unfilled = SharedPacking(real, kept, tree) if fills else None
        self._sequences: dict[torch.device, Sequences] = {}

    @functools.cached_property
    def padding_sees_nothing(self) -> bool:
        """Whether all that is computed of the padding lies before its row's tokens, so that offsets describe it."""
        return not (self.kept & ~self.real & (self.real.cumsum(1) > 0)).any()

    def sequences(self, device: torch.device) -> Sequences:
        if (found := self._sequences.get(device)) is None:
            queries, shared = self.on(device).with_filler, [*self.tree.shared, *[0] * len(self.owners)]
            lists = self._key_ends, shared[: len(self.owners) + 1], [*self.owners, 0]
            keys, *rest = (self.kept.new_tensor(own, dtype=torch.int32).to(device, non_blocking=True) for own in lists)
            keys = queries if len(self.owners) == self.shape[0] else offsets_of_ops.vouch_for(keys, self.rows)
            found = self._sequences[device] = Sequences(queries, keys, *rest)
            shared_keys.vouch_for(found.shared_lengths, keys, shared_keys.Tree(*lists[:2], device))
        return found

    def by_sequence(self, by_row: Tensor) -> Tensor:
        """From something for each row to one for each of the sequences in `offsets`."""
        return by_row.index_select(0, self.sequences(by_row.device).owners[:-1])

    def stretches(self, kinds: list[int]) -> list[tuple[int, int]]:
        """Given a kind for each row: the kinds of the packed rows, each with the number in a stretch of it."""
        lengths = self.offsets(self.kept.device).diff().tolist()
        groups = itertools.groupby(zip(self.owners, lengths, strict=True), lambda pair: kinds[pair[0]])
        return [(kind, sum(length for _, length in group)) for kind, group in groups]

    def distinct(self, labelled: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Of the labelled positions, one for each token and label, as bool [B, S]; and how many each stands for."""
        positions, sources = np.flatnonzero(labelled.numpy()), self.on(self.kept.device).sources
        assert sources is not None
        pairs = sources.numpy()[positions] + self.count * targets.numpy().reshape(-1)[positions].astype(np.int64)
        _, first, counts = np.unique(pairs, return_index=True, return_counts=True)
        chosen = np.zeros(labelled.numel(), bool)
        chosen[positions[first]] = True
        return torch.from_numpy(chosen).view(self.shape), torch.from_numpy(counts[first.argsort()].astype(np.float32))


def refuse_own_gradient(states: Tensor) -> None:
    """For hidden states that the next layer packs again. A loss on them is right, but their gradient is no row's."""

    def check(grad: Tensor | None) -> None:
        if (own := alive()) is not None and torch_compat.is_gradient_read(own, hooks):
            raise RuntimeError(STATES_WERE_DIFFERENTIATED)

    if states.grad_fn is not None:
        alive = weakref.ref(states)
        states.register_hook(check)
        hooks = torch_compat.tensor_hooks(states)
