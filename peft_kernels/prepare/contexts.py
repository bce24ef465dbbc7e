"""Short passages of a corpus that hold the new words, cut by the old tokenizer and by the new."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from peft_kernels.prepare.corpus import Corpus, Split, texts_of

_PASSAGE = re.compile(r"(?:\s*\S+){1,24}")
_BOUNDARY = re.compile(r"(?<=\w)\W")
LONGEST = 128  # tokens, for text without spaces


class Context(NamedTuple):
    old: list[int]
    new: list[int]
    sources: list[list[int]]  # for each new position, the old ones with the same text


class Batch(NamedTuple):
    old: dict[str, Tensor]
    new: dict[str, Tensor]
    weights: Tensor  # [B, new positions, old positions]; a row sums to 1, or to 0 where nothing corresponds


def _parts(text: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """Halves, between words where there are several, until each part fits."""
    if len(text) < 2 or fits(text):
        yield text
        return
    cuts = (found.start() for found in _BOUNDARY.finditer(text))
    cut = min(cuts, key=lambda at: abs(2 * at - len(text)), default=len(text) // 2)
    yield from _parts(text[:cut], fits)
    yield from _parts(text[cut:], fits)


def passages(
    corpus: Corpus, split: Split, words: Sequence[str], per_word: int, fits: Callable[[str], bool]
) -> list[str]:
    """The first that give each word so many, or all that it has."""
    wanted, found = dict.fromkeys(words, per_word), list[str]()
    whole = (match[0] for text in texts_of(corpus) for match in _PASSAGE.finditer(text.rstrip()))
    for passage in (part for text in whole if wanted.keys() & split(text) for part in _parts(text, fits)):
        if own := wanted.keys() & split(passage):
            found.append(passage)
            for word in own:
                if left := wanted.pop(word) - 1:
                    wanted[word] = left
        if not wanted:
            break
    return found


def _sources(old: Any, new: Any, first: int, causal: bool) -> Iterator[list[int]]:
    places = {token: place for place, token in enumerate(zip(old.ids, old.offsets, strict=True))}
    for token in zip(new.ids, new.offsets, strict=True):
        index, (start, end) = token
        if index < first:
            yield [places[token]] if token in places else []
        else:
            pieces = [place for place, span in enumerate(old.offsets) if max(span[0], start) < min(span[1], end)]
            yield pieces[-1:] if causal else pieces


def contexts(texts: Sequence[str], old: Any, new: Any, first: int, causal: bool) -> list[Context]:
    """Those with an id from `first` on. In a causal model, only a word's last piece has seen all of it."""
    pairs = zip(*(own(list(texts)).encodings if texts else () for own in (old, new)), strict=True)
    return [Context(a.ids, b.ids, list(_sources(a, b, first, causal))) for a, b in pairs if max(b.ids) >= first]


def batch_of(rows: Sequence[Context], pad: int, device: torch.device) -> Batch:
    def inputs(sequences: list[list[int]]) -> dict[str, Tensor]:
        ids = [torch.tensor(own, device=device) for own in sequences]
        mask = pad_sequence([torch.ones_like(own) for own in ids], True)
        return {"input_ids": pad_sequence(ids, True, pad), "attention_mask": mask}

    old, new = inputs([row.old for row in rows]), inputs([row.new for row in rows])
    weights = torch.zeros(*new["input_ids"].shape, old["input_ids"].shape[1])
    pairs = [(b, i, j) for b, row in enumerate(rows) for i, own in enumerate(row.sources) for j in own]
    weights[tuple(torch.tensor(pairs, dtype=torch.long).view(-1, 3).T)] = 1
    return Batch(old, new, (weights / weights.sum(2, keepdim=True).clamp(min=1)).to(device))
