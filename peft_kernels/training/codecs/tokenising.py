"""Texts into tokens, with memory for no more than is kept of them."""

from collections.abc import Iterator, Sequence
from typing import Any

from peft_kernels.training.batching import Features

_AT_ONCE = 100_000  # characters. A tokenizer holds some hundred bytes for each
_MARGIN = 128  # tokens, further back than which a cut in a text changes none


def beginning(tokenizer: Any, text: str, room: int) -> str:
    """Enough of it to have more than `room` tokens, and the same ones as all of it."""
    size = 8 * (room + _MARGIN)
    while size < len(text) and tokenizer.truncation_side == "right":
        if len(tokenizer(text[:size], verbose=False)["input_ids"]) > room + _MARGIN:
            return text[:size]
        size *= 4
    return text


def _beginnings(tokenizer: Any, room: int, texts: Sequence[str]) -> list[str]:
    """Of two texts that are both cut, the longer keeps a token more, so it stays the longer."""
    short = [beginning(tokenizer, text, room) for text in texts]
    if len(texts) < 2 or any(len(part) == len(text) for part, text in zip(short, texts, strict=True)):
        return short
    first, second = (len(tokenizer(text, verbose=False)["input_ids"]) for text in texts)
    longer = int(first <= second)
    short[longer] = beginning(tokenizer, texts[longer], len(tokenizer(short[1 - longer], verbose=False)["input_ids"]))
    return short


def _chunks(tokenizer: Any, room: int, sides: Sequence[Sequence[str]]) -> Iterator[list[list[str]]]:
    chunk, size = list[Sequence[str]](), 0
    for whole in zip(*sides, strict=True):
        chunk.append(_beginnings(tokenizer, room, whole))
        if (size := size + sum(map(len, chunk[-1]))) > _AT_ONCE:
            yield [list(side) for side in zip(*chunk, strict=True)]
            chunk, size = [], 0
    if chunk:
        yield [list(side) for side in zip(*chunk, strict=True)]


def _as_text(tokenizer: Any, row: Features) -> None:
    """T5's tokenizer has the special tokens' names as pieces, and finds them even when told not to."""
    special, unknown = set(tokenizer.all_special_ids), tokenizer.unk_token_id
    pairs = zip(row["input_ids"], row.pop("special_tokens_mask"), strict=True)
    if unknown is not None:
        row["input_ids"] = [unknown if token in special and not added else token for token, added in pairs]


def tokenised(
    tokenizer: Any, room: int, *sides: Sequence[str], targets: bool = False, markup: bool = False, **options: Any
) -> tuple[list[Features], list[bool]]:
    """Of texts or pairs: each one's row, and whether it was cut.

    A special token's name in a text stays text, unless that is `markup`.
    """
    options |= {"return_attention_mask": False, "verbose": False}
    options |= {} if markup else {"split_special_tokens": True, "return_special_tokens_mask": True}
    rows, cut = list[Features](), list[bool]()
    for chunk in _chunks(tokenizer, room, sides):
        texts = dict(zip(("text_target",) if targets else ("text", "text_pair"), chunk, strict=False))
        found = tokenizer(**texts, **options)
        cut += (too_long := [len(ids) > room for ids in found["input_ids"]])
        if any(too_long):
            found = tokenizer(**texts, truncation=True, max_length=room, **options)
        rows += [dict(zip(found, values, strict=True)) for values in zip(*found.values(), strict=True)]
    for row in () if markup else rows:
        _as_text(tokenizer, row)
        if not row["input_ids"]:  # a text of characters that the tokenizer drops
            row.update(dict.fromkeys(row, (0,)), input_ids=[tokenizer.pad_token_id])
    return rows, cut
