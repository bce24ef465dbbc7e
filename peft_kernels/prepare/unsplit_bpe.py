"""New words for a BPE that is given a whole text at once, as SentencePiece's is in Llama 2, Mistral and Gemma.

A pre-tokenizer cuts out the new words alone, which `ignore_merges` then finds in the vocabulary. The text between them
still goes through the merges in one piece, and so keeps its ids.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from peft_kernels.prepare.tokenizer_json import Spec

_LETTER = r"\p{L}\p{M}"


def _escaped(text: str) -> str:
    return "".join(one if one.isalnum() else f"\\x{{{ord(one):x}}}" for one in text)


def _any_of(texts: Iterable[str]) -> str:
    """As a trie, since a regex tries its alternatives in turn."""
    groups = itertools.groupby(sorted(set(texts)), key=lambda text: text[:1])
    choices = [first and _escaped(first) + _any_of(text[1:] for text in own) for first, own in groups]
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(reversed(choices))})"


def _split(pattern: str) -> Spec:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def word_cutter(marker: str) -> Any:
    """Cuts marked text into runs of letters and runs of anything else, each with the marker before it."""
    from tokenizers import Regex, pre_tokenizers

    mark = _escaped(marker)
    return pre_tokenizers.Split(Regex(f"{mark}?(?:[{_LETTER}]+|[^{mark}{_LETTER}]+)"), "isolated")


def _unreached(model: Any, entries: Iterable[str]) -> list[Spec]:
    """`ignore_merges` would also find an entry that no merge reaches, such as a byte's name, if it were all of a text.

    These steps cut such a text where the merges leave a boundary anyway.
    """

    def ids(text: str) -> list[int]:
        return [token.id for token in model.tokenize(text)]

    pieces = {entry: own for entry in entries if len(own := ids(entry)) > 1}
    steps, left = [], set(pieces)
    while left:
        rests = collections.defaultdict(list)
        for entry in sorted(left):
            cuts = ((entry[:at], entry[at:]) for at in range(1, len(entry)))
            for head, rest in itertools.islice((cut for cut in cuts if ids(cut[0]) + ids(cut[1]) == pieces[entry]), 1):
                rests[head].append(rest)
        if rests:
            choices = "|".join(rf"{_escaped(head)}(?={_any_of(own)}\z)" for head, own in rests.items())
            steps.append(_split(rf"\A(?:{choices})"))
        left = {rest for own in rests.values() for rest in own if rest in pieces}
    return steps


def isolate(spec: Spec, model: Any, spellings: Sequence[str]) -> None:
    """`model` is the one that `spec` describes, which does not have the spellings yet."""
    own = spec["pre_tokenizer"]
    steps = [] if own is None else list(own["pretokenizers"]) if own["type"] == "Sequence" else [own]
    marked = max((place + 1 for place, step in enumerate(steps) if step["type"] == "Metaspace"), default=0)
    if spellings:
        steps.insert(marked, _split(f"{_any_of(spellings)}(?![{_LETTER}])"))
    steps += _unreached(model, [*spec["model"]["vocab"], *(token["content"] for token in spec["added_tokens"])])
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
