"""Word vectors from a file or from another library's object, checked and in one form."""

import os
import warnings
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from peft_kernels.prepare.vector_files import VectorFile, VectorsError

__all__ = ["VectorsError", "WordVectors", "as_vectors", "read_vectors"]


@dataclass(frozen=True)
class WordVectors:
    words: list[str]
    vectors: np.ndarray  # float32 [words, dim]
    counts: list[int] | None = None  # how often each word was seen, where that is known


def _first_not_finite(vectors: np.ndarray) -> int | None:
    step = max(1, (1 << 20) // vectors.shape[1])  # a mask of the whole array would add a quarter to its memory
    for start in range(0, len(vectors), step):
        if not (finite := np.isfinite(vectors[start : start + step])).all():
            return start + int(finite.all(axis=1).argmin())
    return None


def _warn(source: object, words: list[str], what: str) -> None:
    if words:
        subject = "1 word" if len(words) == 1 else f"{len(words)} words"
        warnings.warn(f"{source}: {subject} {what} (first: {words[0]!r})", stacklevel=3)


_REPEATED = "skipped as a duplicate; a word keeps its first vector"


def read_vectors(path: str | os.PathLike[str], *, limit: int | None = None) -> WordVectors:
    """Reads word2vec text or binary, GloVe or fastText .vec, gzipped or not, whatever the file is called.

    With `limit`, only that many rows are read. Duplicates and words that are not UTF-8 are warned of.
    """
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int | np.integer) or limit < 1):
        raise ValueError(f"limit is {limit!r}; it must be a positive integer or None")
    seen: dict[str, None] = {}
    undecoded, repeated = [], []
    # These grow in place as rows arrive, so nothing is allocated on the header's word.
    data, places = bytearray(), array("q")
    with VectorFile(Path(path)) as file:
        if file.promised is not None and limit is not None and limit > file.promised:
            limit = None  # so that a surplus is counted to its end
        for place, raw, values in islice(file, limit):
            try:
                word = raw.decode()
            except UnicodeDecodeError:
                undecoded.append(word := raw.decode(errors="replace"))
            if word in seen:
                repeated.append(word)
            else:
                seen[word] = None
                places.append(place)
                data += values
    words, rows = list(seen), len(seen) + len(repeated)
    if file.promised is not None and rows not in (file.promised, limit):
        raise VectorsError(f"{path}: the header promises {file.promised} rows, but the file has {rows}")
    if not words:
        raise VectorsError(f"{path} is empty: it has a header and no vectors")
    vectors = np.frombuffer(data, "<f4").astype(np.float32, copy=False).reshape(len(words), file.dim)
    if (row := _first_not_finite(vectors)) is not None:
        raise file.error(places[row], f"the vector of {words[row]!r} holds NaN or infinity")
    _warn(path, undecoded, "not in UTF-8, kept with U+FFFD in place of the bad bytes")
    _warn(path, repeated, _REPEATED)
    _warn(path, file.doubtful, "ending in a space and digits, taken as part of the word and not as a value")
    return WordVectors(words, vectors)


def _from_gensim(keyed: Any) -> tuple[Any, Any, Any]:
    n = len(keyed.key_to_index)  # unfilled rows may follow
    attributes = getattr(keyed, "expandos", {})
    counts = attributes.get("count")
    if counts is not None:
        counts = counts[:n]
        # For a file without counts gensim makes up n, n - 1, ...; only training sets sample_int.
        made_up = "sample_int" not in attributes and (np.diff(counts) == -1).all()
        if made_up or not (counts > 0).all():
            counts = None
    return keyed.index_to_key[:n], keyed.vectors[:n], counts


def _plain(value: Any) -> Any:
    if not hasattr(value, "is_floating_point"):  # torch's tensors have it
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)  # numpy has no bfloat16


def _matrix(source: str, words: list[str], vectors: Any) -> np.ndarray:
    if isinstance(vectors, list | tuple):
        vectors = [_plain(row) for row in vectors]
    try:
        matrix = np.asarray(_plain(vectors))
    except ValueError as error:
        lengths = [len(row) if hasattr(row, "__len__") else 1 for row in vectors]
        for word, length in zip(words, lengths, strict=False):
            if length != lengths[0]:
                raise VectorsError(f"{source}: {word!r} has {length} values, but {words[0]!r} {lengths[0]}") from error
        raise VectorsError(f"{source}: the vectors are no matrix: {error}") from error
    if matrix.dtype.kind not in "fiu":
        raise VectorsError(f"{source}: the vectors hold {matrix.dtype}, not real numbers")
    if matrix.ndim != 2 or len(matrix) != len(words) or not matrix.size:
        raise VectorsError(f"{source}: {len(words)} words need vectors of [{len(words)}, dim], not {[*matrix.shape]}")
    with np.errstate(over="ignore"):  # reported below, with the word
        matrix = matrix.astype(np.float32, copy=False)
    if (row := _first_not_finite(matrix)) is not None:
        raise VectorsError(f"{source}: the vector of {words[row]!r} (row {row}) holds NaN or infinity in float32")
    return matrix


def _counts(source: str, words: list[str], counts: Any) -> list[int]:
    values = np.asarray(_plain(counts))
    if values.shape != (len(words),):
        raise VectorsError(f"{source}: {len(words)} words need counts of [{len(words)}], not {[*values.shape]}")
    for word, count in zip(words, values.tolist(), strict=True):
        if not (isinstance(count, int | float) and count >= 0 and float(count).is_integer()):
            raise VectorsError(f"{source}: the count of {word!r} is {count!r}; it must be a whole number, 0 or more")
    return [int(count) for count in values.tolist()]


def as_vectors(value: Any) -> WordVectors:
    """Takes a path, an object with `words` and `vectors` (and `counts`), gensim's KeyedVectors or Word2Vec, or a
    mapping from word to vector. A float32 array is shared, not copied, unless duplicates have to go.
    """
    if isinstance(value, str | os.PathLike):
        return read_vectors(value)
    source = f"the {type(value).__name__} of vectors"
    if hasattr(keyed := getattr(value, "wv", value), "index_to_key"):
        words, vectors, counts = _from_gensim(keyed)
    elif hasattr(value, "words") and hasattr(value, "vectors"):
        words, vectors, counts = value.words, value.vectors, getattr(value, "counts", None)
    elif isinstance(value, Mapping):
        words, vectors, counts = value.keys(), list(value.values()), None
    else:
        raise TypeError(
            f"vectors is a {type(value).__name__}; it must be a path, an object with .words and .vectors, "
            "gensim's KeyedVectors or Word2Vec, or a mapping from word to vector"
        )
    if isinstance(words, str | set | frozenset) or not isinstance(words, Iterable):
        raise VectorsError(f"{source}: words is a {type(words).__name__}; it must list strings in the vectors' order")
    words = list(words)
    if not words:
        raise VectorsError(f"{source} is empty")
    first: dict[str, int] = {}
    for row, word in enumerate(words):
        if not isinstance(word, str):
            raise VectorsError(f"{source}: word {row} is {word!r}, not a string")
        words[row] = str(word)  # numpy's strings too
        first.setdefault(words[row], row)
    vectors = _matrix(source, words, vectors)
    counts = None if counts is None else _counts(source, words, counts)
    if len(first) < len(words):
        _warn(source, [word for row, word in enumerate(words) if first[word] != row], _REPEATED)
        rows = list(first.values())
        vectors, counts = vectors[rows], None if counts is None else [counts[row] for row in rows]
    return WordVectors(list(first), vectors, counts)
