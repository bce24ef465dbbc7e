"""What every format is read into, and the limits that they share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

MAX_ROW = 10_000_000  # characters
MAX_COLUMNS = 4096
MAX_DEPTH = 64  # lists and objects within one another
TOO_LONG = f"the row is longer than the limit of {MAX_ROW:,} characters"
TOO_WIDE = f"there are more columns than the limit of {MAX_COLUMNS:,}"
EMPTY = "empty rows skipped"

Cell = str | list[str] | None


class DataError(ValueError):
    """A data file is damaged or ambiguous, or an option does not fit it."""


class Row(NamedTuple):
    line: int
    cells: dict[str, Cell]
    values: dict[str, Any] | None = None  # each column's JSON value, in a format that has types
    faults: Mapping[str, str] = MappingProxyType({})  # why a column's cell cannot be used: "holds the error #N/A"


class Source(NamedTuple):
    """A file or a sheet, and what its rows are called in messages."""

    path: Path
    unit: str = "line"

    def at(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def error(self, line: int, cause: str) -> DataError:
        return DataError(f"{self.at(line)}: {cause}")


def fold(name: str) -> str:
    """What is left of a name without its case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\u200b\ufeff]", "", unicodedata.normalize("NFKC", name)).casefold()


def check_names(names: Sequence[str], where: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{where}: {TOO_WIDE}")
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{where}: {count} columns are named {name[:80]!r}; give each a name of its own")


def own_names(names: Sequence[str], expected: Sequence[str], where: str, notes: list[str]) -> list[str]:
    """A name that comes again is numbered, unless it is expected: then it is unclear which column is meant."""
    wanted, seen, own = set(map(fold, expected)), Counter[str](), []
    for name in names:
        seen[name] += 1
        own.append(f"{name} ({seen[name]})" if name and seen[name] > 1 and fold(name) not in wanted else name)
    check_names(list(filter(None, own)), where)
    notes += [
        f"the name {old!r} comes again, and is read as {new!r}"
        for old, new in zip(names, own, strict=True)
        if old != new
    ]
    return own


class Table:
    """`read` goes through the file once, and counts by cause whatever it leaves out or fills in."""

    def __init__(
        self, source: Source, columns: list[str], read: Callable[[Counter[str]], Iterator[Row]], notes: Sequence[str]
    ) -> None:
        self.path, self.columns = source.path, columns
        self.notes = [f"{self.path}: {note}" for note in notes]
        self._source, self._read, self._opening_notes = source, read, len(notes)

    def find(self, name: str) -> str | None:
        """The column that has this name but for case, spaces, underscores and hyphens."""
        found = [column for column in self.columns if fold(column) == fold(name)]
        if len(found) > 1:
            raise DataError(f"{self.path}: {name!r} could be column {' or '.join(map(repr, found))}; rename one")
        return found[0] if found else None

    def where(self, row: Row) -> str:
        return self._source.at(row.line)

    def __iter__(self) -> Iterator[Row]:
        counts: Counter[str] = Counter()
        for row in self._read(counts):
            filled = [cell if isinstance(cell, str) else " ".join(cell) for cell in row.cells.values() if cell]
            if sum(map(len, filled)) > MAX_ROW:
                raise self._source.error(row.line, TOO_LONG)
            if row.faults or any(map(str.strip, filled)):
                counts["cells that cannot be read"] += len(row.faults)
                yield row
            else:
                counts[EMPTY] += 1
        self.notes[self._opening_notes :] = [f"{self.path}: {what}: {n:,}" for what, n in counts.items() if n]
