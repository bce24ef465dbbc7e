"""Edits to the content of a tokenizer.json that put new entries into its model's own vocabulary."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

Spec = dict[str, Any]

_RETIRED = "\ufdd0"  # a noncharacter, which text does not hold
_MARGIN = 2.0**-16  # for each character, so a new word also beats a shorter new word and a suffix
_NUDGE = 2.0**-36


def extend(spec: Spec, spellings: Mapping[str, Sequence[int]], size: int) -> None:
    """Gives the spellings, each with its old pieces, the ids from `size` on.

    Added tokens that lie past the model's vocabulary move into it, or loading would number them after the new words.
    """
    model, added = spec["model"], {token["id"]: token["content"] for token in spec["added_tokens"]}
    if model["type"] != "Unigram":
        model["vocab"].update({content: index for index, content in added.items()})
        model["vocab"].update({spelling: size + offset for offset, spelling in enumerate(spellings)})
        if model["type"] == "BPE":
            model["ignore_merges"] = True  # a chain of merges would need tokens of its own, and change other words
        return

    vocab = model["vocab"]
    floor = min(score for _, score in vocab)  # the unknown token's score follows from it, so it stays
    vocab += [[added[index], floor] for index in range(len(vocab), size)]
    for spelling, pieces in spellings.items():
        # Just enough to beat the old pieces: with more, a new "fib" would cut the known "fibre".
        known = "".join(vocab[piece][0] for piece in pieces) == spelling
        score = sum(vocab[piece][1] for piece in pieces) + _MARGIN * len(spelling) if known else floor
        vocab.append([spelling, max(score, floor)])
    steady_scores(spec)


def steady_scores(spec: Spec) -> None:
    """Moves Unigram scores, by about 1e-11, to numbers that the tokenizers library reads back exactly.

    It misreads the last bit of a quarter of them, on loading and on copying, and that breaks the tie between "g gg"
    and "gg g" the other way. A step that is a power of two keeps the low bits, so sums round as they did.
    """
    if spec["model"]["type"] == "Unigram":
        for entry in spec["model"]["vocab"]:
            while _as_read(entry[1]) != entry[1]:
                entry[1] += _NUDGE


def _as_read(score: float) -> float:
    """serde_json rounds twice: the digits to a float, and then that over a power of ten."""
    digits, _, exponent = repr(score).partition("e")
    whole, _, fraction = digits.partition(".")
    places = len(fraction) - int(exponent or 0)
    return float(whole + fraction) / float(f"1e{places}") if places > 0 else score


def retire(spec: Spec, entries: Collection[str]) -> None:
    """Respells BPE entries that no merge reaches, so that `ignore_merges` finds none. They decode as before."""
    if not entries:
        return
    model, entries = spec["model"], set(entries)
    for entry in entries:
        model["vocab"][entry + _RETIRED] = model["vocab"].pop(entry)
    model["merges"] = [pair for pair in model["merges"] if entries.isdisjoint((*pair, "".join(pair)))]
    drop_mark = {"type": "Replace", "pattern": {"String": _RETIRED}, "content": ""}
    join_with_spaces = {"type": "WordPiece", "prefix": _RETIRED, "cleanup": False}  # as is done with no decoder
    spec["decoder"] = {"type": "Sequence", "decoders": [drop_mark, spec["decoder"] or join_with_spaces]}
