"""Choosing the words to add, and reporting on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from peft_kernels.prepare.alignment import Alignment
from peft_kernels.prepare.lexicon import Entry, Lexicon

_SHOWN, _NEIGHBOURS = 8, 5


class Candidate(NamedTuple):
    entry: Entry
    place: int  # among the words that were given
    seen: float  # how often

    @property
    def saving(self) -> float:
        """An unknown token loses the word altogether, which counts as one token more."""
        return self.seen * (len(self.entry.pieces) - 1 + self.entry.unknown)


class Selection(NamedTuple):
    new: list[Candidate]
    shared: dict[int, int]  # by token id, its word's place
    unfit: int  # words that cannot be one token
    tokens_per_word: tuple[float, float]


def select(
    lexicon: Lexicon, words: Sequence[str], counts: Mapping[str, int] | None, min_count: int, max_new: int | None
) -> Selection:
    """Those that save the most tokens. `counts` is by normalised word; without it, Zipf's law gives one by place."""
    found: dict[str, Candidate] = {}
    entries = lexicon.look_up(words)
    for place, entry in enumerate(entries):
        if entry is not None and entry.word not in found:
            found[entry.word] = Candidate(
                entry, place, 1 / (place + 1) if counts is None else counts.get(entry.word, 0)
            )
    whole = [one for one in found.values() if len(one.entry.pieces) == 1 and not one.entry.unknown]
    found = {word: one for word, one in found.items() if lexicon.follows_spaces(word)}
    lacking = [one for one in found.values() if one.saving and (counts is None or one.seen >= min_count)]
    new = sorted(lacking, key=lambda one: -one.saving)[:max_new]
    if not new:
        seen = "" if counts is None else f", or is seen fewer than min_count={min_count} times"
        raise ValueError(
            f"there is nothing to add: each of the {len(words):,} words is one token already, cannot be one{seen}"
        )

    weighed = [(one.entry, one.seen) for one in found.values()]
    if counts is not None:
        rest = [word for word in counts if word not in found and lexicon.follows_spaces(word)]
        weighed += [(e, counts[word]) for word, e in zip(rest, lexicon.look_up(rest), strict=True) if e is not None]
    total = sum(count for _, count in weighed)
    before = sum(count * len(entry.pieces) for entry, count in weighed)
    after = before - sum(one.seen * (len(one.entry.pieces) - 1) for one in new)
    shared = {one.entry.pieces[0]: one.place for one in whole}
    return Selection(new, shared, entries.count(None), (before / total, after / total))


def neighbours(table: Tensor, rows: Tensor, words: Sequence[str], tokenizer: Any) -> dict[str, list[str]]:
    """The old tokens nearest to the first few new words, by the cosine about the table's mean."""
    centre = (table := table.detach().float().cpu()).mean(0)
    cosines = (rows[:_SHOWN].float() - centre) @ F.normalize(table - centre).T
    nearest = cosines.topk(min(_NEIGHBOURS, len(table))).indices.tolist()
    return {word: [tokenizer.decode([i]).strip() for i in ids] for word, ids in zip(words, nearest, strict=False)}


class Distillation(NamedTuple):
    """An error is a hidden state's squared distance from its target, as a share of the target's square.

    It is the mean over a sample of the passages that the rows trained on.
    """

    passages: int
    unseen: int  # new words that no passage held, whose rows stay as they started
    error_before: float
    error_after: float

    def __str__(self) -> str:
        errors = f"the hidden states' error went from {self.error_before:.3g} to {self.error_after:.3g}"
        unseen = f"; {self.unseen:,} words were in none, and keep their start" * bool(self.unseen)
        return f"distilled on {self.passages:,} passages: {errors}{unseen}"


@dataclass(frozen=True, repr=False)
class VocabularyReport:
    """Print it, or read its fields.

    Attributes:
        tokenizer: the new one. The one that was given stays as it was.
        added: the new words, as the tokenizer normalises them, from the greatest saving down.
        ids: theirs.
        tokens_per_word: before and after, of each word alone after a space. Only a whole new word counts as changed.
        counted: whether those come from counts, and not from Zipf's law on the vectors' order.
        unfit: how many of the words offered cannot be one token, such as phrases.
        blended: how many old rows were blended.
        alignment: the map and the quality of its fit, if one was needed.
        distillation: what that trained on and how far it got, if it was asked for.
    """

    tokenizer: Any
    added: list[str]
    ids: range
    tokens_per_word: tuple[float, float]
    counted: bool
    unfit: int
    blended: int
    alignment: Alignment | None
    neighbours: dict[str, list[str]] = field(default_factory=dict)
    distillation: Distillation | None = None

    def __repr__(self) -> str:
        (before, after), fit = self.tokens_per_word, self.alignment
        lines = [
            f"{len(self.added):,} words added, as ids {self.ids[0]:,} to {self.ids[-1]:,}: "
            + ", ".join(self.added[: 2 * _SHOWN])
            + ", ..." * (len(self.added) > 2 * _SHOWN),
            f"tokens per word: {before:.3f} before, {after:.3f} after"
            + ("" if self.counted else " (estimated from the vectors' order)"),
        ]
        if fit is not None:
            lines.append(
                f"map: fitted on {fit.shared:,} shared words with ridge {fit.ridge:.2g}; "
                f"R² {fit.r2:.3f}, and {fit.held_out_r2:.3f} on held-out words"
            )
        lines += [str(self.distillation)] * (self.distillation is not None)
        lines += [f"{self.blended:,} old rows blended"] * bool(self.blended)
        lines += [f"{self.unfit:,} words left out, since they cannot be one token"] * bool(self.unfit)
        nearest = (f"  {word}: {', '.join(others)}" for word, others in self.neighbours.items())
        return "\n".join([*lines, "nearest old tokens:", *nearest])
