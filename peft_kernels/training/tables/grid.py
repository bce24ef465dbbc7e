"""Finding the header in a grid of cells, be it a sheet or delimited text, and naming the cells below it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from peft_kernels.training.tables.table import EMPTY, Cell, DataError, Row, Source, Table, check_names, fold, own_names

HEAD = 30  # the header is among this many first rows that are not empty

Line = tuple[int, list[str]]


class Header(NamedTuple):
    line: int  # 0 where the names are not in the file
    names: list[str]  # "" for a column without one
    matches: int = 0  # how many of them were expected


class SheetCell(str):
    """The text that a spreadsheet shows, with what is behind it."""

    value: Any = None
    fault = ""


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


def read_grid(
    source: Source, lines: Callable[[], Iterator[Line]], header: Header, expected: Sequence[str], notes: list[str]
) -> Table:
    try:
        # Without an expected name, one that comes twice rather shows that this row is data.
        names = own_names(header.names, expected if header.matches else header.names, source.at(header.line), notes)
    except DataError as error:
        raise DataError(f"{error}; if this is no header, name the columns with --columns") from error
    places, sheet = {name: place for place, name in enumerate(names) if name}, source.unit != "line"
    width = max(places.values()) + 1
    unnamed = [place for place in range(width) if not header.names[place]]
    folded = [fold(name) for name in header.names[:width]]

    def read(counts: Counter[str]) -> Iterator[Row]:
        for line, cells in lines():
            if line == header.line:
                continue
            faults = {at: cell.fault for at, cell in enumerate(cells) if isinstance(cell, SheetCell) and cell.fault}
            if not filled(cells) and not faults:
                counts[EMPTY] += 1
            elif line < header.line:
                counts["title lines skipped above the header"] += 1
            elif filled(cell for at, cell in enumerate(cells[width:], width) if at not in faults):
                found = max(place for place, cell in enumerate(cells) if cell.strip()) + 1
                namer = "the header" if header.line else "--columns"
                advice = "name every column" + ", and quote a text that holds the separator" * (not sheet)
                raise source.error(line, f"the row has {found} cells, but {namer} has {width}; {advice}")
            elif width > 1 and len(cells) >= width and all(map(_same_name, cells, folded)):
                counts["rows skipped that repeat the column names"] += 1
            else:
                if len(cells) < width:
                    counts["rows that lack their last cells, read as empty"] += not sheet
                    cells = cells + [""] * (width - len(cells))
                nameless = [at for at in (*unnamed, *range(width, len(cells))) if at in faults or cells[at].strip()]
                counts["cells left out because their column has no name"] += len(nameless)
                texts: dict[str, Cell] = {name: str(cells[at]) or None for name, at in places.items()}
                values = {name: getattr(cells[at], "value", None) for name, at in places.items()} if sheet else None
                yield Row(line, texts, values, {name: faults[at] for name, at in places.items() if at in faults})

    return Table(source, list(places), read, notes)


def _same_name(cell: str, folded: str) -> bool:
    return len(cell) < 200 and fold(cell) == folded
