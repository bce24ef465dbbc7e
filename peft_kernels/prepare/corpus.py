"""Counts a corpus's words and trains word2vec on them, reading it once and never holding it in memory."""

import gzip
import io
import json
import math
import os
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import IO

from peft_kernels.prepare.vectors import WordVectors

Corpus = str | os.PathLike[str] | Iterable[str]  # a string is a path
Split = Callable[[str], list[str]]

_SENTENCE = 10_000  # gensim ignores a sentence's words beyond these
_PIECE = 1 << 20  # characters read at once; text8 is a single line of 100 MB
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and the bytes that did not decode


class CorpusError(ValueError):
    """A corpus is damaged, is not text, or has too few words."""


def _name(corpus: Corpus) -> str:
    return os.fspath(corpus) if isinstance(corpus, str | os.PathLike) else "the corpus"


def _lines(path: Path) -> Iterator[str]:
    """A very long line comes in pieces, cut at a space where it has one."""
    if os.path.isdir(path):
        raise CorpusError(f"{path} is a folder; a corpus is one text file, or an iterable of strings")
    if not os.path.exists(path):
        raise FileNotFoundError(f"corpus is {str(path)[:200]!r}, which is no file; pass texts themselves in a list")
    number, rest = 1, ""
    with path.open("rb") as raw:
        stream = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        try:
            with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as file:
                while piece := file.readline(_PIECE):
                    if bad := _NOT_TEXT.search(piece):
                        byte = ord(bad[0]) & 0xFF
                        raise CorpusError(f"{path}, line {number}: byte {byte:#04x} is not text; save it as UTF-8")
                    text, rest = rest + piece, ""
                    if piece.endswith("\n"):
                        text, number = text[:-1], number + 1
                    elif len(piece) == _PIECE and (space := max(text.rfind(" "), text.rfind("\t"))) > 0:
                        text, rest = text[:space], text[space:]
                    yield text
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise CorpusError(f"{path}, line {number}: the gzip file is truncated or damaged: {error}") from error
    if rest:
        yield rest


def texts_of(corpus: Corpus) -> Iterator[str]:
    if isinstance(corpus, str | os.PathLike):
        yield from _lines(Path(corpus))
        return
    # A DatasetDict or a DataFrame iterates over strings too, but they are the names of its parts.
    if isinstance(corpus, bytes | Mapping) or hasattr(corpus, "columns") or not isinstance(corpus, Iterable):
        raise TypeError(f"corpus is a {type(corpus).__name__}; it must be a path or strings, such as a column of texts")
    # A set's order changes with PYTHONHASHSEED.
    for index, text in enumerate(sorted(corpus, key=str) if isinstance(corpus, set | frozenset) else corpus):
        if not isinstance(text, str):
            raise CorpusError(f"text {index} of the corpus is a {type(text).__name__}, not a string: {text!r:.80}")
        yield text


def _split_texts(corpus: Corpus, split: Split) -> Iterator[list[str]]:
    empty = True
    for text in texts_of(corpus):
        words = split(text)
        if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"split gave {words!r:.80} for {text!r:.80}; it must give a list of strings")
        if words:
            empty = False
            yield words
    if empty:
        hint = "; an iterator can be read only once" if isinstance(corpus, Iterator) else ""
        raise CorpusError(f"{_name(corpus)} is empty: it has no words{hint}")


def count_words(corpus: Corpus, split: Split) -> Counter[str]:
    """How often each word occurs, `split` giving the words of a text."""
    counts: Counter[str] = Counter()
    for words in _split_texts(corpus, split):
        counts.update(words)
    return counts


class _Spool:
    """Sentences in a file, to be read once an epoch. As JSON, because a word may hold any character."""

    def __init__(self, file: IO[str]) -> None:
        self.file = file

    def add(self, words: list[str]) -> None:
        for start in range(0, len(words), _SENTENCE):
            self.file.write(json.dumps(words[start : start + _SENTENCE], separators=(",", ":")) + "\n")

    def __iter__(self) -> Iterator[list[str]]:
        self.file.seek(0)
        return map(json.loads, self.file)


def _check_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**32:
        raise ValueError(f"{name} is {value!r}; it must be an integer from {least} to 2**32 - 1")


def _default_epochs(words: int) -> int:
    return min(30, max(5, math.ceil(10_000_000 / words)))


def train_vectors(
    corpus: Corpus, split: Split, *, size: int = 100, min_count: int = 5, epochs: int | None = None, seed: int = 0
) -> WordVectors:
    """Trains gensim's Word2Vec, and gives the words seen `min_count` times or more, most frequent first.

    `corpus` is a UTF-8 file with a text a line, gzipped or not, or any iterable of strings. `split` gives a text's
    words. Without `epochs`, it makes enough passes for ten million words in all, but 5 to 30.
    """
    _check_integer("size", size, 1)
    _check_integer("min_count", min_count, 1)
    _check_integer("seed", seed, 0)
    if epochs is not None:
        _check_integer("epochs", epochs, 1)
    try:
        from gensim.models import Word2Vec
    except ImportError as error:
        raise ImportError("training word vectors needs gensim: pip install 'peft-kernels[vocab]'") from error

    counts: Counter[str] = Counter()
    with tempfile.TemporaryFile("w+", encoding="ascii") as file:
        spool, has_context = _Spool(file), False
        for words in _split_texts(corpus, split):
            counts.update(words)
            spool.add(words)
            has_context |= len(words) > 1
        file.flush()  # a full disk must fail here: gensim hangs if its reading thread raises
        word, most = counts.most_common(1)[0]
        if most < min_count:
            raise CorpusError(
                f"no word of {_name(corpus)} reaches min_count={min_count}; "
                f"the most frequent, {word!r:.80}, has {most}. Lower min_count or give more text"
            )
        if not has_context:
            raise CorpusError(f"no text of {_name(corpus)} has two words, and word2vec learns from a word's neighbours")
        # Several workers would race for the weights, and no seed would fix the result.
        model = Word2Vec(vector_size=size, min_count=min_count, seed=seed, workers=1)
        model.build_vocab_from_freq({word: count for word, count in counts.items() if count >= min_count})
        model.train(spool, total_words=counts.total(), epochs=epochs or _default_epochs(counts.total()))
    words = model.wv.index_to_key
    return WordVectors(words, model.wv.vectors, [counts[word] for word in words])
