import contextlib
import gzip
import io
import os
import pickle
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from peft_kernels.prepare import vector_files
from peft_kernels.prepare.vectors import VectorsError, WordVectors, as_vectors, read_vectors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WORDS = ["the", "NA", "1990", "0.5", "nan", "né", "a\xa0b", "\x85", "x\u2028y"]
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 3)).astype(np.float32)


def encoded(word):
    return word if isinstance(word, bytes) else word.encode()


def text(words=WORDS, vectors=VECTORS, *, header=True, sep=" ", end="\n"):
    rows = [
        encoded(word) + (sep + sep.join(map(str, row)) + end).encode()
        for word, row in zip(words, vectors, strict=False)
    ]
    return (f"{len(words)} {len(vectors[0])}{end}".encode() if header else b"") + b"".join(rows)


def binary(words=WORDS, vectors=VECTORS, *, end=b""):
    rows = [encoded(word) + b" " + row.astype("<f4").tobytes() + end for word, row in zip(words, vectors, strict=False)]
    return b"%d %d\n" % (len(words), vectors.shape[1]) + b"".join(rows)


def promising(rows, content):
    return b"%d" % rows + content[content.index(b" ") :]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "vectors.dat").write_bytes(content)
        return read_vectors(path, **options)

    return read


@pytest.fixture
def data():
    if "PEFT_KERNELS_DATA" not in os.environ:
        pytest.skip("PEFT_KERNELS_DATA is not set")
    return Path(os.environ["PEFT_KERNELS_DATA"])


def assert_holds(found, words, vectors):
    assert found.words == words
    np.testing.assert_array_equal(found.vectors, np.asarray(vectors, np.float32), strict=True)


@contextlib.contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


FORMS = {
    "text": text(),
    "no header": text(header=False),
    "tabs": text(sep="\t"),
    "bom": b"\xef\xbb\xbf" + text(),
    "bom, no header": b"\xef\xbb\xbf" + text(header=False),
    "crlf": text(end="\r\n"),
    "trailing spaces": text(end="  \n"),
    "blank lines": b"\n" + text(end="\n \r\n\n"),
    "no final newline": text()[:-1],
    "binary": binary(),
    "binary, newlines": binary(end=b"\n"),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", FORMS)
def test_forms(read, form, pack):
    found = read(pack(FORMS[form]))
    assert_holds(found, WORDS, VECTORS)
    assert found.counts is None and found.vectors.flags.writeable
    assert_holds(read(pack(FORMS[form]), limit=2), WORDS[:2], VECTORS[:2])
    assert_holds(read(pack(FORMS[form]), limit=99), WORDS, VECTORS)


@pytest.mark.parametrize("form", FORMS)
def test_rows_across_chunks(read, form, monkeypatch):
    for chunk in range(64, 96):
        monkeypatch.setattr(vector_files, "_CHUNK", chunk)
        assert_holds(read(FORMS[form]), WORDS, VECTORS)


@pytest.mark.parametrize("start", [b"1 2\n", b"1\n\x80?", b"\n\n\n?", b"   ?", b"333?"])
def test_binary_values_that_look_like_text(read, start):
    vectors = VECTORS.copy()
    vectors[0, 0] = np.frombuffer(start, "<f4")[0]
    assert_holds(read(binary(vectors=vectors)), WORDS, vectors)


@pytest.mark.parametrize("header", [True, False])
def test_spaces_inside_words(read, header):
    words = [". . .", "at name@domain.com", "1 1/2", " ", "to infinity", "1 2 go", "the"]
    assert_holds(read(text(words, header=header)), words, VECTORS[:7])


def test_a_word_that_ends_in_a_number(read):
    with pytest.warns(UserWarning, match="1 word ending in a space and digits.*'route 66'"):
        assert_holds(read(text(["route 66", "a", "b"], header=False)), ["route 66", "a", "b"], VECTORS[:3])
    assert_holds(read(b"1 2\nweb 2.0\t0.5 0.25\n"), ["web 2.0"], [[0.5, 0.25]])
    assert_holds(read(b"a\t1 2\nweb 2.0\t3 4\n"), ["a", "web 2.0"], [[1, 2], [3, 4]])


@pytest.mark.parametrize("form", [text, binary])
def test_words_that_are_not_utf8(read, form):
    with pytest.warns(UserWarning, match="2 words not in UTF-8") as caught:
        found = read(form([b"a\xe3\x83", b"ok", b"caf\xe9"]))
    assert len(caught) == 1
    assert_holds(found, ["a\ufffd", "ok", "caf\ufffd"], VECTORS[:3])


@pytest.mark.parametrize("form", [text, binary])
def test_duplicates_keep_the_first(read, form):
    with pytest.warns(UserWarning, match="2 words skipped as a duplicate") as caught:
        found = read(form(["a", "a", "b", "a"]))
    assert len(caught) == 1
    assert_holds(found, ["a", "b"], VECTORS[[0, 2]])


def archive(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr("a.txt", text())
    elif kind == "tar":
        with tarfile.open(fileobj=buffer, mode="w:gz") as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    else:
        np.save(buffer, VECTORS)
    return buffer.getvalue()


BAD = [
    (b"", "is empty"),
    (b" \n\r\n", "is empty"),
    (b"0 3\n", "is empty"),
    (b"1 0\na\n", "a vector has 1 to"),
    (b"Some prose.\nAnd more.\n", "no word2vec.*Some prose"),
    (b"0.1\t0.2\n" * 4, "numbers but no words"),
    (promising(10, text()), "promises 10 rows, but the file has 9"),
    (promising(10, binary()), "promises 10 rows, but the file has 9"),
    (promising(7, text()), "promises 7 rows, but the file has 9"),
    (promising(7, binary()), "promises 7 rows, but the file has 9"),
    (promising(99, binary()), "promises 99 rows of 3 values, more than its .* bytes can hold"),
    (gzip.compress(promising(10**12, text())), "promises 1000000000000 rows .* can hold"),
    (binary()[:-2], "record 9: .*truncated.* 8 whole records of 9"),
    (binary(["new york", "b", "c"], end=b"\n"), "record 2: .*has a space"),
    (gzip.compress(text())[:-12], "truncated or damaged gzip"),
    (gzip.compress(text())[:-8] + bytes(8), "damaged gzip.*CRC"),
    (b"2 2\na 0.1 0.2\n\nb 0.1", "line 4: 'b' has 1 values, not 2"),
    (b"2 2\na 0.1 0.2 0.3\nb 0.1 0.2 0.3\n", "line 2: 'a' has 3 values, not 2"),
    (b"a 1 2\nb 1 2 3\n", "line 2: 'b' has 3 values, not 2"),
    (b"a\t0.1\t0.2\nb\t0.1\t0.2\t0.3\n", "line 2: 'b' has 3 values, not 2"),
    (b"2 2\n\xe9 0,1 0,2\nb 0,1 0,2\n", "line 2: '0,1' stands where"),
    (b"1 2\nab 0.125 xy\n", "line 2: 'xy' stands where"),
    (b"a 1 2\n\nb nan 2\n", "line 3: .*'b' holds NaN"),
    (b"a 1 -inf\n", "line 1: .*'a' holds NaN or infinity"),
    (b"a 1 1e39\n", "line 1: .*too large for float32"),
    (binary(["a", "b"], np.array([[1, 2], [np.inf, 1]])), "record 2: .*'b' holds NaN"),
    (b"\xba\x16\x4f\x2f\x0c\0\0\0", "native fastText model"),
    *((pickle.dumps({"a": [1.0]}, protocol), "is a pickle") for protocol in range(6)),
    (gzip.compress(pickle.dumps({})), "is a pickle"),
    (archive("zip"), "zip archive"),
    (archive("tar"), "tar archive"),
    (archive("npy"), r"\.npy array"),
    (text().decode().encode("utf-16"), "UTF-16"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_files(read, content, message):
    with pytest.raises(VectorsError, match=rf"vectors\.dat.*{message}"):
        read(content)


def test_bad_arguments(read, tmp_path):
    with pytest.raises(VectorsError, match="is a folder"):
        read_vectors(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        read_vectors(tmp_path / "absent")
    for limit in (0, -1, 1.5, True):
        with pytest.raises(ValueError, match="limit is"):
            read(text(), limit=limit)


def test_a_limit_stops_reading_but_hides_no_shortfall(read):
    assert read(b"a 1 2\nb 1 2\nc x\n", limit=2).words == ["a", "b"]
    with pytest.raises(VectorsError, match="promises 11 rows, but the file has 9"):
        read(promising(11, text()), limit=10)


@pytest.mark.parametrize(("start", "place"), [(b"", "line 1"), (text(), "line 11"), (binary(), "record 10")])
def test_an_endless_line_is_not_held(read, start, place):
    content = gzip.compress(start + b"x" * (16 << 20), 1)
    with memory_below(10 << 20), pytest.raises(VectorsError, match=f"{place}: it does not end"):
        read(content)


def test_nothing_is_allocated_on_a_header_that_gzip_could_hold(read):
    vectors = np.random.default_rng(0).normal(size=(200, 300))
    content = gzip.compress(promising(100_000, binary(list(map(str, range(200))), vectors)), 1)
    with memory_below(10 << 20), pytest.raises(VectorsError, match="100000 rows, but the file has 200"):
        read(content)


def test_memory_is_little_more_than_the_array(read):
    vectors = np.ones((8000, 1000), np.float32)
    content = binary(list(map(str, range(8000))), vectors)
    with memory_below(1.35 * vectors.nbytes):
        assert read(content).vectors.shape == vectors.shape


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("word_vectors/word2vec_pre_kv_c", {}),
        ("word_vectors/high_precision.kv.txt", {}),
        ("word_vectors/high_precision.kv.bin", {"binary": True}),
        ("word_vectors/euclidean_vectors.bin", {"binary": True}),
        ("word_vectors/poincare_vectors.bin", {"binary": True}),
        ("word_vectors/test_glove.txt", {"no_header": True}),
        ("word_vectors/lee_fasttext.vec", {}),
        ("word_vectors/crime-and-punishment.vec", {}),
        ("word_vectors/pang_lee_polarity_fasttext.vec", {}),
        ("word_vectors/w2v_keyedvectors_load_test.modeldata", {}),
        ("word_vectors_c/similarity.bin", {"binary": True}),
        ("word_vectors_c/similarity.txt", {}),
        ("word_vectors_c/similarity.nodims", {"no_header": True}),
        ("word_vectors_c/utf8-incomplete.bin", {"binary": True}),
    ],
)
def test_real_files_agree_with_gensim(data, name, options):
    models = pytest.importorskip("gensim.models")
    theirs = models.KeyedVectors.load_word2vec_format(data / name, unicode_errors="replace", **options)
    bad = sum("\ufffd" in word for word in theirs.index_to_key)
    with pytest.warns(UserWarning, match=f"{bad} words? not in UTF-8") if bad else contextlib.nullcontext():
        assert_holds(read_vectors(data / name), theirs.index_to_key, theirs.vectors)


def test_real_files_that_are_refused(data):
    with pytest.raises(VectorsError, match="native fastText"):
        read_vectors(data / "word_vectors/crime-and-punishment.bin")
    with pytest.raises(VectorsError, match="promises 3 rows, but the file has 1"):
        read_vectors(data / "word_vectors/pretrained.vec")


def test_a_path_is_read_without_gensim(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim", None)
    (path := tmp_path / "vectors").write_bytes(text())
    assert_holds(as_vectors(path), WORDS, VECTORS)
    assert_holds(as_vectors(str(path)), WORDS, VECTORS)


def test_float32_is_shared():
    assert as_vectors(WordVectors(WORDS, VECTORS)).vectors is VECTORS
    assert np.shares_memory(as_vectors(WordVectors(WORDS, torch.from_numpy(VECTORS))).vectors, VECTORS)


@pytest.mark.parametrize(
    "convert", [list, np.array, lambda rows: torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True)]
)
def test_objects_and_mappings(convert):
    rows = [[1, 2], [3, 4]]
    found = as_vectors(SimpleNamespace(words=np.array(["a", "b"]), vectors=convert(rows), counts=convert([7, 5])))
    assert_holds(found, ["a", "b"], rows)
    assert repr((found.words, found.counts)) == "(['a', 'b'], [7, 5])"
    assert_holds(as_vectors({"a": convert(rows[0]), "b": convert(rows[1])}), ["a", "b"], rows)


def test_duplicates_in_an_object():
    with pytest.warns(UserWarning, match="1 word skipped"):
        found = as_vectors(WordVectors(["a", "a", "b"], VECTORS[:3], [9, 8, 7]))
    assert_holds(found, ["a", "b"], VECTORS[[0, 2]])
    assert found.counts == [9, 7]


def test_gensim_objects_have_counts_only_where_real(tmp_path):
    models = pytest.importorskip("gensim.models")
    model = models.Word2Vec(vector_size=4, min_count=1)
    model.build_vocab([list("aaabbc")])  # counts that look like gensim's made-up ones
    for value in (model, model.wv):
        assert_holds(found := as_vectors(value), ["a", "b", "c"], model.wv.vectors)
        assert found.counts == [3, 2, 1] and np.shares_memory(found.vectors, model.wv.vectors)

    (path := tmp_path / "vectors").write_bytes(text(["a", "b", "a", "c"]))
    assert_holds(found := as_vectors(models.KeyedVectors.load_word2vec_format(path)), list("abc"), VECTORS[[0, 1, 3]])
    assert found.counts is None
    (vocab := tmp_path / "counts").write_text("a 90\nb 20\nc 3\n")
    assert as_vectors(models.KeyedVectors.load_word2vec_format(path, fvocab=vocab)).counts == [90, 20, 3]

    model.save(str(path))
    with pytest.raises(VectorsError, match="is a pickle"):
        read_vectors(path)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({}, "is empty"),
        ({"a": [1, 2], "b": [1]}, "'b' has 1 values, but 'a' 2"),
        ({"a": 1.0}, r"\[1, dim\], not \[1\]"),
        ({"a": []}, r"not \[1, 0\]"),
        ({"a": ["1"]}, "not real numbers"),
        ({"a": [1j]}, "not real numbers"),
        ({1: [1.0]}, "word 0 is 1, not a string"),
        ({"a": [1.0], "b": [1e39]}, "'b' .*infinity"),
        (WordVectors(["a"], VECTORS), r"1 words need .*not \[9, 3\]"),
        (WordVectors("ab", VECTORS[:2]), "words is a str"),
        (WordVectors(["a"], VECTORS[:1], [1, 2]), r"counts of \[1\], not \[2\]"),
        (WordVectors(["a"], VECTORS[:1], [-1]), "count of 'a' is -1"),
        (WordVectors(["a"], VECTORS[:1], [0.5]), "count of 'a' is 0.5"),
    ],
)
def test_bad_objects(value, message):
    with pytest.raises(VectorsError, match=message):
        as_vectors(value)


def test_nan_is_found_beyond_the_first_block():
    vectors = np.zeros((3, 1 << 19), np.float32)
    vectors[2, -1] = np.nan
    with pytest.raises(VectorsError, match=r"'c' \(row 2\)"):
        as_vectors(WordVectors(list("abc"), vectors))


def test_an_array_alone_is_refused():
    with pytest.raises(TypeError, match="ndarray; it must be a path"):
        as_vectors(VECTORS)
