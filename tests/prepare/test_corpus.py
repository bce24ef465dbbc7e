import gzip
import hashlib
import os
import random
import subprocess
import sys
import tracemalloc
from collections import Counter
from importlib.util import find_spec

import numpy as np
import pytest

from peft_kernels.prepare import corpus
from peft_kernels.prepare.corpus import CorpusError, count_words, train_vectors

needs_gensim = pytest.mark.skipif(find_spec("gensim") is None, reason="gensim is not installed")


def topic_texts(texts):
    """A text draws its words from one of two topics, a and b."""
    draw = random.Random(0)
    return [" ".join(f"{'ab'[i % 2]}{draw.randrange(40)}" for _ in range(10)) for i in range(texts)]


TEXTS = topic_texts(100)


@pytest.fixture
def file(tmp_path):
    def file(content):
        (path := tmp_path / "corpus.dat").write_bytes(content)
        return path

    return file


@pytest.fixture
def trainings(monkeypatch):
    """The sentences and options that gensim is given, in place of training."""
    from gensim.models import Word2Vec

    calls = []
    monkeypatch.setattr(Word2Vec, "train", lambda _, sentences, **options: calls.append((list(sentences), options)))
    return calls


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_file_has_a_text_a_line(file, pack, start, end):
    texts = ["é b", "c\u2028d\x85e", "é b", "last"]
    path = file(pack((start + end.join(texts)).encode()))
    assert count_words(path, lambda text: [text]) == count_words(str(path), lambda text: [text]) == Counter(texts)


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_long_line_is_cut_between_words(file, monkeypatch, end):
    line = " ".join(TEXTS[:5])
    path, lengths = file((line + end).encode()), []
    for piece in range(10, len(line) + 2):
        monkeypatch.setattr(corpus, "_PIECE", piece)
        lengths.clear()
        assert count_words(path, lambda text: lengths.append(len(text)) or text.split()) == Counter(line.split())
        assert max(lengths) <= piece + 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", " is empty"),
        (b"\n \n", " is empty"),
        (b"fine\ncaf\xe9\n", ", line 2: byte 0xe9"),
        ("text".encode("utf-16-le"), ", line 1: byte 0x00"),
        (gzip.compress(b"a b\n" * 9)[:-10], ", line .*truncated"),
    ],
    ids=["empty", "blank", "latin-1", "utf-16", "cut gzip"],
)
def test_bad_files(file, content, message):
    with pytest.raises(CorpusError, match=rf"corpus\.dat{message}"):
        count_words(file(content), str.split)


def test_bad_corpora(tmp_path):
    for value, error, message in [
        (tmp_path, CorpusError, "is a folder"),
        ("a text and no path " * 99, FileNotFoundError, "in a list"),
        (["a", None], CorpusError, "text 1 of the corpus is a NoneType"),
        ({"train": TEXTS}, TypeError, "corpus is a dict"),
        (None, TypeError, "corpus is a NoneType"),
        (iter([]), CorpusError, "only once"),
    ]:
        with pytest.raises(error, match=message):
            count_words(value, str.split)
    for split in (str.lower, lambda text: [1]):
        with pytest.raises(TypeError, match="must give a list of strings"):
            count_words(TEXTS, split)


@pytest.mark.parametrize("option", [{"size": 0}, {"min_count": 0}, {"epochs": 0}, {"epochs": 1.5}, {"seed": -1}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} is"):
        train_vectors(TEXTS, str.split, **option)


def test_without_gensim(monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim.models", None)
    with pytest.raises(ImportError, match=r"peft-kernels\[vocab\]"):
        train_vectors(TEXTS, str.split)


@needs_gensim
@pytest.mark.parametrize(
    ("texts", "message"), [([], "is empty"), (["a b a"], "min_count=5.*'a', has 2"), (["a"] * 5, "two words")]
)
def test_too_little_text(texts, message):
    with pytest.raises(CorpusError, match=message):
        train_vectors(texts, str.split)


@needs_gensim
def test_vectors_learn_the_topics():
    texts = [*topic_texts(1000), "rare a1"]
    found = train_vectors(texts, str.split, size=16)
    counts = Counter(" ".join(texts).split())
    del counts["rare"]
    assert dict(zip(found.words, found.counts, strict=True)) == counts
    assert found.counts == sorted(found.counts, reverse=True)
    assert found.vectors.shape == (80, 16) and found.vectors.dtype == np.float32
    unit = found.vectors / np.linalg.norm(found.vectors, axis=1, keepdims=True)
    similarity, topics = unit @ unit.T, np.array([word[0] for word in found.words])
    same = topics[:, None] == topics
    assert similarity[same].min() > similarity[~same].max()


@needs_gensim
def test_every_kind_of_corpus_is_split_once_and_trains_alike(file):
    expected = train_vectors(TEXTS, str.split, size=8, epochs=3)
    for value in (iter(TEXTS), file("\n".join(TEXTS).encode())):
        seen = []
        found = train_vectors(value, lambda text, seen=seen: seen.append(text) or text.split(), size=8, epochs=3)
        assert seen == TEXTS and found.words == expected.words
        np.testing.assert_array_equal(found.vectors, expected.vectors)
    for option in ({"epochs": 3, "seed": 1}, {"epochs": 4}):
        assert not np.array_equal(train_vectors(TEXTS, str.split, size=8, **option).vectors, expected.vectors)


@needs_gensim
def test_no_word_is_lost_or_changed(trainings):
    words = ["a b", "c\nd", "é", "\ud800", '"'] * 5000
    train_vectors(["text"], lambda _: words)
    ((sentences, _),) = trainings
    assert [len(sentence) for sentence in sentences] == [10_000, 10_000, 5000]
    assert [word for sentence in sentences for word in sentence] == words


@needs_gensim
def test_a_small_corpus_gets_more_passes(trainings):
    train_vectors(TEXTS, str.split)
    assert trainings[0][1] == {"total_words": 1000, "epochs": 30}
    assert [corpus._default_epochs(words) for words in (10**6, 10**8)] == [10, 5]


@needs_gensim
def test_the_corpus_is_not_held(monkeypatch):
    monkeypatch.setattr("gensim.models.Word2Vec.train", lambda _, sentences, **options: sum(map(len, sentences)))
    tracemalloc.start()
    try:
        train_vectors((f"{'x' * 4000} {i % 7}" for i in range(2000)), str.split, size=4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.exhaustive
@needs_gensim
def test_another_process_gives_the_same_vectors():
    script = """
import hashlib, sys, types
for name in ("peft_kernels", "peft_kernels.prepare"):  # their __init__ would spend seconds on importing torch
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [sys.argv[1]]
from peft_kernels.prepare.corpus import train_vectors
found = train_vectors(set(sys.stdin.read().splitlines()), str.split, size=8, epochs=2)
print(found.words, hashlib.sha256(found.vectors).hexdigest())
"""
    texts = topic_texts(3000)  # several of gensim's batches
    other = {**os.environ, "PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    command = [sys.executable, "-c", script, os.path.dirname(corpus.__file__)]
    theirs = subprocess.run(command, input="\n".join(texts), env=other, stdout=subprocess.PIPE, text=True, check=True)
    ours = train_vectors(set(texts), str.split, size=8, epochs=2)
    assert theirs.stdout == f"{ours.words} {hashlib.sha256(ours.vectors).hexdigest()}\n"
