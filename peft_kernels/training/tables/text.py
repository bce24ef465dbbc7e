"""A text file's lines, in whichever encoding and with whichever line ends it was saved."""

import codecs
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, islice
from pathlib import Path

from peft_kernels.training.tables.table import MAX_ROW, TOO_LONG, DataError, Row, Source, Table

_BLOCK = 1 << 20
_NO_TEXT = re.compile("[\0\ud800-\udfff]")


def _guess(path: Path) -> str:
    from charset_normalizer import from_bytes

    with path.open("rb") as file:
        while (block := file.read(_BLOCK)).isascii() and block and b"\0" not in block:
            pass  # ASCII tells nothing
        wide = b"\0" in block
        block += b"" if wide else file.readline(4 * MAX_ROW)
    # Left to choose among all code pages, the library takes short Western texts for Baltic or Chinese ones.
    names = ["utf_32", "utf_16", "utf_16_le", "utf_16_be"] if wide else ["utf_8", "utf_16", "cp1252"]
    found = from_bytes(block, cp_isolation=names, threshold=0.2 if wide else math.inf, preemptive_behaviour=False)
    if wide and (best := found.best()):
        return best.encoding
    fitting = {name for match in found for name in match.could_be_from_charset}
    return next((name for name in names if name in fitting), "utf_8")  # reading then names the line that is not


def _is_utf8(line: str) -> bool:
    """Whether a line that was read as Windows-1252 holds UTF-8, which chance all but never gives."""
    return not line.isascii() and "\ufffd" not in line.encode("cp1252", "replace").decode("utf-8", "replace")


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.source = Source(path)
        try:
            self.encoding = codecs.lookup(_guess(path) if encoding is None else encoding).name
            "a".encode(self.encoding)  # base64 and the like are codecs too
        except (LookupError, ValueError) as error:
            raise DataError(f"{path}: --encoding {encoding!r} is no text encoding; try utf-8 or cp1252") from error
        self._guessed = encoding is None and self.encoding == "cp1252"
        self.notes = ["not Unicode, so read as Windows-1252; if letters look wrong, pass --encoding"] * self._guessed

    def pieces(self) -> Iterator[tuple[int, str]]:
        """Numbered lines with their "\\n". One that is past the limit comes in several pieces."""
        number = 1
        advice = f"this is not {self.encoding} text; save the file as UTF-8, or name its encoding with --encoding"
        try:
            with self.source.path.open(encoding=self.encoding, errors="surrogateescape") as file:
                while line := file.readline(MAX_ROW + 1):
                    if "\0" in line or (not line.isascii() and _NO_TEXT.search(line)):
                        raise self.source.error(number, advice)
                    if self._guessed and _is_utf8(line):
                        raise self.source.error(number, "this line is UTF-8 and others are not; save all as UTF-8")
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
