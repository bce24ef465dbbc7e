"""A text file's lines, in whichever encoding and with whichever line ends it was saved."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path

from peft_kernels.training.tables.table import MAX_ROW, TOO_LONG, DataError, Row, Source, Table

# Among all code pages, a short Western text passes for a Baltic or a Chinese one.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NO_TEXT = re.compile("[\ud800-\udfff]")


def _sample(path: Path) -> bytes:
    """What is not ASCII in the first line that has any. No more, or a damaged line would garble all the others."""
    with path.open("rb") as file:
        if b"\0" in (start := file.read(1 << 16)):  # UTF-16 has no lines until it is decoded
            return start
    with path.open(encoding="utf-8", errors="surrogateescape") as text:
        line = next((line for line in iter(lambda: text.readline(MAX_ROW), "") if not line.isascii()), "")
    return re.sub("[\0-\x7f]+|$", " ", line).encode(errors="surrogateescape") if line else b""


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        import chardet  # the Python API has no use for it

        self.source = Source(path)
        name = encoding or chardet.detect(_sample(path), include_encodings=_ENCODINGS)["encoding"]
        try:
            self.encoding = codecs.lookup(name or "utf-8").name  # of what is no text, reading names the line
            "a".encode(self.encoding)  # base64 and the like are codecs too
        except (LookupError, ValueError) as error:
            raise DataError(f"{path}: --encoding {encoding!r} is no text encoding; try utf-8 or cp1252") from error
        western = not encoding and self.encoding == "cp1252"
        self.notes = ["not Unicode, so read as Windows-1252; if letters look wrong, pass --encoding"] * western

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Numbered lines with their "\\n". One that is past the limit comes in several pieces."""
        number = 1
        advice = f"this is not {self.encoding} text; save the file as UTF-8, or name its encoding with --encoding"
        try:
            with self.source.path.open(encoding=self.encoding, errors="surrogateescape") as file:
                while line := file.readline(MAX_ROW + 1):
                    if "\0" in line:
                        raise self.source.error(number, "this holds a NUL; remove it, or name the file's --encoding")
                    if not line.isascii() and _NO_TEXT.search(line):
                        raise self.source.error(number, advice)
                    yield number, line.lstrip("\ufeff")  # files that were joined have a mark in the middle too
                    number += line.endswith("\n")
        except UnicodeError as error:  # raised for a whole buffer, so the line is not known exactly
            raise DataError(f"{self.source.at(number)} or later: {advice}") from error
        except OSError as error:
            raise DataError(f"{self.source.path} cannot be read: {error.strerror}") from error

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for number, line in self.pieces():
            if len(line) >= MAX_ROW and not line.endswith("\n"):
                raise self.source.error(number, TOO_LONG)
            yield number, line

    def head(self, count: int) -> list[str]:
        """Some lines from the first that is not blank, without their ends."""
        return list(islice(dropwhile(lambda line: not line.strip(), (line.rstrip("\n") for _, line in self)), count))


def read_lines(file: TextFile) -> Table:
    def read(_: Counter[str]) -> Iterator[Row]:
        return (Row(number, {"text": line.rstrip("\n")}) for number, line in file)

    return Table(file.source, ["text"], read, file.notes)
