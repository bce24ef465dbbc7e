"""Embeddings for new words, in any table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from peft_kernels.ops.arguments import check_choice, check_count, check_flag, check_shape
from peft_kernels.prepare.alignment import Alignment, align
from peft_kernels.prepare.vectors import as_vectors

INITS = ("aligned", "pieces", "random", "unaligned")
_MIXED = 1024  # old rows in a random one


class NewRows(NamedTuple):
    rows: Tensor
    blended_ids: Tensor
    blended: Tensor
    alignment: Alignment | None


def _random(table: Tensor, count: int, seed: int) -> Tensor:
    """About the old rows' mean, with half their spread in each direction, so that none stands out as a logit."""
    generator = torch.Generator().manual_seed(seed)
    some = table[torch.randperm(len(table), generator=generator)[:_MIXED]].float()
    weights = torch.randn(count, len(some), generator=generator) / (2 * len(some) ** 0.5)
    return table.mean(0, dtype=torch.float32) + weights @ (some - some.mean(0))


def _means(table: Tensor, pieces: Sequence[Sequence[int]]) -> Tensor:
    ids, inverse = torch.tensor([i for own in pieces for i in own], dtype=torch.long).unique(return_inverse=True)
    lengths = torch.tensor([len(own) for own in pieces], dtype=torch.long)
    return F.embedding_bag(inverse, table[ids].float(), lengths.cumsum(0) - lengths, mode="mean")


def new_rows(
    table: Tensor, vectors: Any, shared: Mapping[int, int], new: Sequence[int], pieces: Sequence[Sequence[int]],
    init: str, blend: bool, seed: int,
) -> NewRows:  # fmt: skip
    """`new` has the words' places among the `vectors`, and `shared` a place for each id that has one."""
    table, ids = table.detach().cpu(), torch.tensor(list(shared), dtype=torch.long)
    alignment, blended = None, table[:0].float()
    if init == "aligned" or blend:
        alignment = align(known := torch.from_numpy(vectors[list(shared.values())]), table[ids])
        blended = (table[ids].double() + alignment(known)) / 2 if blend else blended
    if init == "pieces":
        rows = _means(table, pieces)
    elif init == "random":
        rows = _random(table, len(new), seed)
    elif init == "aligned" and alignment is not None:
        rows = alignment(torch.from_numpy(vectors[list(new)]))
    elif (rows := torch.from_numpy(vectors[list(new)])).shape[1] != table.shape[1]:
        raise ValueError(
            f"init is 'unaligned', but the vectors are {rows.shape[1]} wide, and the table {table.shape[1]}"
        )
    return NewRows(rows.to(table.dtype), ids[: len(blended)], blended.to(table.dtype), alignment)


class ExpandedTable(NamedTuple):
    table: Tensor
    words: list[str]  # the old ones, and then the new
    alignment: Alignment | None


def expand_table(
    table: Tensor, words: Sequence[str], vectors: Any, max_new: int | None = None, *,
    init: str = "aligned", blend: bool = False, seed: int = 0,
) -> ExpandedTable:  # fmt: skip
    """A longer copy of a table with a row for each of `words`, such as an LSTM's. The vectors' first words are added.

    The other arguments are those of `expand_vocab`. There is no tokenizer, and so no init "pieces".
    """
    check_shape("table", table, "words, width", len(words), None)
    check_choice("init", init, tuple(name for name in INITS if name != "pieces"))
    check_flag("blend", blend)
    if max_new is not None:
        check_count("max_new", max_new)
    vectors, ids = as_vectors(vectors), {word: index for index, word in enumerate(words)}
    places = {word: place for place, word in enumerate(vectors.words)}
    shared = {ids[word]: place for word, place in places.items() if word in ids}
    new = [place for word, place in places.items() if word not in ids][:max_new]
    made = new_rows(table, vectors.vectors, shared, new, (), init, blend, seed)
    longer = torch.cat([table.detach(), made.rows.to(table.device)])
    longer[made.blended_ids] = made.blended.to(table.device)
    return ExpandedTable(longer, [*words, *(vectors.words[place] for place in new)], made.alignment)
