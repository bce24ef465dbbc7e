"""The rows of a word2vec, GloVe or fastText .vec file, whose form is told from its first bytes.

Words stay bytes until their row is cut up, so that only ASCII separates: U+00A0, U+0085 and U+2028 occur inside words.
"""

import codecs
import gzip
import re
import struct
import zlib
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

_CHUNK = 1 << 20  # bytes read at once, and the most that a line or a record may have
_SAMPLE = 16  # lines from which the form is told
_DEFLATE_RATIO = 1032  # the most that a byte of gzip unpacks to

_HEADER = re.compile(rb"\s*(\d{1,30})[ \t]+(\d{1,30})[ \t\r]*(?:\n|\Z)")
_NUMBER = re.compile(rb"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_TEXT_ROW_END = re.compile(rb"[ \t][-+]?(?:[\d.,][-+\d.,e]*|nan|inf)\Z", re.IGNORECASE)
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x1f\ufffd]")
_FOREIGN = {
    rb"\xba\x16\x4f\x2f": "a native fastText model; use the .vec file that comes with it",
    rb"\x80[\x02-\x05]|\([dl]p\d+\n|[\]}]q[\0\1]|ccopy_?reg\n": (
        "a pickle, such as gensim's .model or .kv, and loading one would run code; if you trust it, load it yourself "
        "and pass the object, or write it out with save_word2vec_format"
    ),
    rb"PK(?:\x03\x04|\x05\x06)": "a zip archive; unpack it and name the file of vectors",
    rb"(?s).{257}ustar(?:\0|  \0)": "a tar archive; unpack it and name the file of vectors",
    rb"\x93NUMPY": "a .npy array, which has no words; pass WordVectors(words, numpy.load(path))",
    rb"BZh[1-9]1AY|\xfd7zXZ\0|\x28\xb5\x2f\xfd": "compressed with bzip2, xz or zstd; unpack it, or use gzip",
    rb"(?:\xff\xfe|\xfe\xff).?\0": "UTF-16 text; save it as UTF-8",
}

Row = tuple[int, bytes, bytes]  # the number of its line or record, its word, and little-endian float32s


class VectorsError(ValueError):
    """Word vectors are damaged, or are of a kind that is not read."""


def _is_float(field: bytes) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _shown(field: bytes) -> str:
    return repr(field[:60].decode(errors="replace"))


def _is_binary(body: bytes, sample: list[bytes]) -> bool:
    """Text may have words that are not UTF-8, and a damaged line, so most lines decide."""
    if 2 * sum(bool(_TEXT_ROW_END.search(line.rstrip()[-200:])) for line in sample) > len(sample):
        return False
    return bool(_NOT_TEXT.search(codecs.utf_8_decode(body[:4096], "replace", False)[0]))


def _trailing_numbers(line: bytes) -> int:
    fields = line.split()[1:]
    return next((i for i, field in enumerate(reversed(fields)) if not _is_float(field)), len(fields))


class VectorFile:
    """Use it in a `with` block, and iterate over it once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.promised: int | None = None  # rows, by the header
        self.dim = 0
        self.unit = "line"
        self.doubtful: list[str] = []  # words such as "route 66", whose end could be a value too many
        self._capacity: int | None = None  # bytes; a pipe's is unknown
        self._source = self._chunks()

    def __enter__(self) -> "VectorFile":
        try:
            self._rows = self._start()
        except BaseException:
            self._source.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._source.close()

    def __iter__(self) -> Iterator[Row]:
        return self._rows

    def error(self, place: int, cause: str) -> VectorsError:
        return VectorsError(f"{self.path}, {self.unit} {place}: {cause}")

    def _chunks(self) -> Generator[bytes, None, None]:
        if self.path.is_dir():
            raise VectorsError(f"{self.path} is a folder; name the file of vectors in it")
        with self.path.open("rb") as raw:
            zipped = raw.peek(2).startswith(b"\x1f\x8b")
            if self.path.is_file():
                self._capacity = self.path.stat().st_size * (_DEFLATE_RATIO if zipped else 1)
            try:
                with gzip.open(raw) if zipped else raw as file:
                    while chunk := file.read(_CHUNK):
                        yield chunk
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise VectorsError(f"{self.path} is a truncated or damaged gzip file: {error}") from error

    def _start(self) -> Iterator[Row]:
        body = next(self._source, b"")
        for signature, kind in _FOREIGN.items():
            if re.match(signature, body):
                raise VectorsError(f"{self.path} is {kind}")
        body, first_line = body.removeprefix(codecs.BOM_UTF8), 1
        if header := _HEADER.match(body):
            self.promised, self.dim = int(header[1]), int(header[2])
            body, first_line = body[header.end() :], 1 + header[0].count(b"\n")
        sample = list(islice(filter(bytes.strip, body.split(b"\n")), _SAMPLE))
        chunks = chain([body], self._source)
        if self.promised is None:
            self.dim = self._width(sample)
            return self._text_rows(chunks, first_line)
        binary = _is_binary(body, sample)
        self._check_header(self.promised, bytes_per_value=4 if binary else 2)
        if binary:
            self.unit = "record"
            return self._binary_rows(chunks)
        return self._text_rows(chunks, first_line)

    def _check_header(self, rows: int, bytes_per_value: int) -> None:
        promise = f"{self.path}: the header promises {rows} rows of {self.dim} values"
        if self._capacity is not None and rows * self.dim * bytes_per_value > self._capacity:
            raise VectorsError(
                f"{promise}, more than its {self.path.stat().st_size} bytes can hold; "
                "the file is truncated or the header is wrong"
            )
        if not 0 < self.dim <= _CHUNK // 8:
            raise VectorsError(f"{promise}, but a vector has 1 to {_CHUNK // 8}")

    def _width(self, sample: list[bytes]) -> int:
        """Without a header it is that of most rows: the first word may itself end in a number."""
        if not sample:
            raise VectorsError(f"{self.path} is empty")
        if len(sample[0]) >= _CHUNK - len(codecs.BOM_UTF8):
            raise self._endless(1)
        if not (dim := Counter(map(_trailing_numbers, sample)).most_common(1)[0][0]):
            raise VectorsError(
                f"{self.path} is no word2vec, GloVe or fastText .vec file: it starts with {_shown(sample[0])}, "
                "not with a header 'rows width' or with words followed by numbers"
            )
        starts = [line.split(None, 1)[0] for line in sample]
        if len(starts) >= 4 and all(b"." in start and _NUMBER.fullmatch(start) for start in starts):
            raise VectorsError(f"{self.path} has numbers but no words; each line must start with its word")
        return dim

    def _endless(self, place: int) -> VectorsError:
        return self.error(place, f"it does not end within {_CHUNK} bytes, so it is no word with its vector")

    def _text_rows(self, chunks: Iterable[bytes], place: int) -> Iterator[Row]:
        pack, rest = struct.Struct(f"<{self.dim}f").pack, b""
        for chunk in chain(chunks, [b"\n"]):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                if line and not line.isspace():
                    word, fields = self._cut(place, line)
                    try:
                        values = pack(*map(float, fields))
                    except ValueError:
                        field = _shown(next(field for field in fields if not _is_float(field)))
                        raise self.error(place, f"{field} stands where one of {self.dim} numbers should") from None
                    except OverflowError:
                        raise self.error(place, f"a value of {_shown(word)} is too large for float32") from None
                    yield place, word, values
                place += 1
            if len(rest) > _CHUNK:
                raise self._endless(place)

    def _cut(self, place: int, line: bytes) -> tuple[bytes, list[bytes]]:
        """Values are counted from the right, which leaves a word its spaces."""
        fields = line.rsplit(None, self.dim)
        if len(fields) == self.dim and line[:1].isspace():  # the word is white space, or nothing
            return line[: len(line) - len(line.lstrip()) - 1], fields
        word = fields.pop(0)
        if len(fields) < self.dim:
            raise self.error(place, f"{_shown(word)} has {len(fields)} values, not {self.dim}")
        parts = word.split()
        if len(parts) > 1 and line.find(b"\t") != len(word):  # a first tab leaves no doubt where the word ends
            fraction = any(_NUMBER.fullmatch(part) and not part.isdigit() for part in parts[1:])
            if fraction or (parts[-1].isdigit() and fields[0].isdigit()):
                raise self.error(
                    place,
                    f"{_shown(parts[0])} has {self.dim + len(parts) - 1} values, not {self.dim}; "
                    f"if the word is {_shown(word)}, put a tab after it",
                )
            if parts[-1].isdigit():
                self.doubtful.append(word.decode(errors="replace"))
        return word, fields

    def _binary_rows(self, chunks: Iterable[bytes]) -> Iterator[Row]:
        size, place, rest = 4 * self.dim, 1, b""
        for chunk in chunks:
            data, start = rest + chunk, 0
            while (space := data.find(b" ", start)) >= 0 and (end := space + 1 + size) <= len(data):
                word = data[start:space].lstrip(b"\r\n")  # the C tool ends a record with a newline, gensim does not
                if b"\n" in word or b"\0" in word:
                    raise self.error(
                        place,
                        f"{_shown(word)} is no word; the file is damaged, its vectors are not {self.dim} float32s, "
                        "or the word before has a space, which the binary form cannot hold",
                    )
                yield place, word, data[space + 1 : end]
                start, place = end, place + 1
            if len(rest := data[start:]) > _CHUNK:
                raise self._endless(place)
        if rest.strip():
            raise self.error(
                place, f"the file is truncated or damaged: it ends after {place - 1} whole records of {self.promised}"
            )
