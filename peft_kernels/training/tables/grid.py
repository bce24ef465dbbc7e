"""Finding the header in a grid of cells, be it a sheet or delimited text, and naming the cells below it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from peft_kernels.training.tables.table import EMPTY, DataError, Row, Source, Table, check_names, fold

HEAD = 30  # the header is among this many first rows that are not empty

Line = tuple[int, list[str]]


class Header(NamedTuple):
    line: int  # 0 where the names are not in the file
    names: list[str]  # "" for a column without one
    matches: int = 0  # how many of them were expected


def filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def head(lines: Iterable[Line]) -> list[Line]:
    return list(islice((line for line in lines if filled(line[1])), HEAD))


def given_header(source: Source, columns: Sequence[str]) -> Header:
    names = [name.strip() for name in columns]
    if isinstance(columns, str) or not names or not all(names):
        raise DataError(f"{source.path}: --columns is {columns!r}; it takes a name for each column")
    check_names(names, f"{source.path}, --columns")
    return Header(0, names)


def find_header(rows: Sequence[Line], expected: Sequence[str]) -> Header:
    """The row with the most expected names, or else the first that is no title."""
    wanted = set(map(fold, expected))
    best, widest, previous = Header(0, []), 0, 0
    for line, cells in rows:
        matches, width = len(wanted & {fold(cell) for cell in cells if len(cell) < 200}), filled(cells)
        # A label may be "text" too, so one match does not turn rows as wide as this one into a title.
        stands_out = matches > 1 or width > widest or widest == 1 or (line > previous + 1 and line <= 10)
        if matches > best.matches and stands_out and (matches > 1 or not best.matches):
            best = Header(line, [cell.strip() for cell in cells], matches)
        widest, previous = max(widest, width), line
    if best.matches:
        return best
    line, cells = next((row for row in rows if filled(row[1]) > 1), rows[0])
    return Header(line, [cell.strip() for cell in cells])


def read_grid(source: Source, lines: Callable[[], Iterator[Line]], header: Header, notes: Sequence[str]) -> Table:
    places = {name: place for place, name in enumerate(header.names) if name}
    try:
        check_names([name for name in header.names if name], source.at(header.line))
    except DataError as error:
        raise DataError(f"{error}; if this is no header, name the columns with --columns") from error
    width = max(places.values()) + 1
    unnamed = [place for place in range(width) if not header.names[place]]
    folded = [fold(name) for name in header.names[:width]]

    def read(counts: Counter[str]) -> Iterator[Row]:
        for line, cells in lines():
            if line == header.line:
                continue
            if not filled(cells):
                counts[EMPTY] += 1
            elif line < header.line:
                counts["title lines skipped above the header"] += 1
            elif filled(cells[width:]):
                found = max(place for place, cell in enumerate(cells) if cell.strip()) + 1
                namer = "the header" if header.line else "--columns"
                advice = "name every column" + ", and quote a text that holds the separator" * (source.unit == "line")
                raise source.error(line, f"the row has {found} cells, but {namer} has {width}; {advice}")
            elif width > 1 and len(cells) >= width and all(map(_same_name, cells, folded)):
                counts["rows skipped that repeat the column names"] += 1
            else:
                if len(cells) < width:
                    counts["rows that lack their last cells, read as empty"] += source.unit == "line"
                    cells = cells + [""] * (width - len(cells))
                counts["cells left out because their column has no name"] += filled(cells[at] for at in unnamed)
                yield Row(line, {name: cells[place] or None for name, place in places.items()})

    return Table(source, list(places), read, notes)


def _same_name(cell: str, folded: str) -> bool:
    return len(cell) < 200 and fold(cell) == folded
