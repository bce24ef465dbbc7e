"""CSV and TSV: which separator a file has, and whether its quotes are markup or text."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from peft_kernels.training.tables.grid import HEAD, Header, Line, filled, find_header, given_header, head, read_grid
from peft_kernels.training.tables.table import MAX_ROW, TOO_LONG, DataError, Table, fold
from peft_kernels.training.tables.text import TextFile

SEPARATORS = ",\t;|"
_ONE_COLUMN = "\0"  # no text holds it
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_QUOTE_ADVICE = 'put the whole cell in quotes, and write a quote within it as ""'
_SWALLOWS = "a quote is opened and swallows the rows up to line {}"


def _lines(file: TextFile) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in file if number > 1 or not _EXCEL_HINT.fullmatch(line))


def _parse(
    file: TextFile, separator: str, *, strict: bool = True, padded: bool = False
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's first line number, its cells, and the lines that it was made from."""
    start, size, taken = 1, 0, list[str]()

    def feed() -> Iterator[str]:
        nonlocal start, size
        for number, line in _lines(file):
            if not taken:
                start, size = number, 0
            taken.append(line)
            if (size := size + len(line)) > MAX_ROW:
                raise file.source.error(start, f"{TOO_LONG}; is a quote left open?")
            yield line

    reader = csv.reader(feed(), delimiter=separator, strict=strict, skipinitialspace=padded)
    while True:
        limit = csv.field_size_limit(MAX_ROW)  # it is the whole process's
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = "text follows a closing quote"
            if "end of data" in str(error):
                cause = "a quote is opened and never closed"
            elif len(taken) > 1:
                cause = _SWALLOWS.format(start + len(taken) - 1)
            raise file.source.error(start, f"{cause}; {_QUOTE_ADVICE}") from error
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield start, cells, taken
        taken = []


def _quoted_rows(file: TextFile, separator: str, header: Header, padded: bool) -> Iterator[Line]:
    """Two stray quotes make valid CSV of the rows between them. Those rows' labels give them away."""
    known: set[tuple[int, str]] = set()
    with suppress(DataError):  # raised again below, in its turn
        for _, cells, taken in islice(_parse(file, separator, padded=padded), 1000):
            if len(taken) == 1:
                known.update((place, cell) for place, cell in enumerate(cells) if 0 < len(cell) < 100)
    for line, cells, taken in _parse(file, separator, padded=padded):
        if len(taken) > 1 and len(header.names) > 1:
            rows = [text.rstrip("\n").split(separator) for text in taken if text.strip()]
            place = next((place for place, cell in enumerate(cells) if "\n" in cell), 0)
            inside = [(at, cell) for row in rows[:-1] for at, cell in enumerate(row) if at > place]
            inside += [(at, cell) for row in rows[1:] for at, cell in enumerate(row) if at < place]
            if all(len(row) == len(header.names) for row in rows) and 2 * sum(c in known for c in inside) > len(inside):
                raise file.source.error(line, f"{_SWALLOWS.format(line + len(taken) - 1)}; {_QUOTE_ADVICE}")
        yield line, cells


def _plain_rows(file: TextFile) -> Iterator[Line]:
    return ((number, line.rstrip("\n").split("\t")) for number, line in _lines(file))


def _quotes_are_text(file: TextFile, header: Header) -> bool:
    """Many TSV files know no quoting: each line is a whole row, with quotes that no CSV writer would leave."""
    stray = False
    for line, cells in _plain_rows(file):
        if line < header.line or not filled(cells):
            continue
        if len(cells) < len(header.names) or filled(cells[len(header.names) :]):
            return False
        for cell in cells:
            if '"' in cell and not _QUOTED.fullmatch(cell):
                stray = True
            elif '""' in cell[1:-1]:
                return False
    return stray


def _sample(file: TextFile, separator: str) -> list[Line]:
    """Under the wrong separator a quote may stay open for good, so only so much is looked at."""
    rows: list[Line] = []
    try:
        for line, cells, _ in _parse(file, separator, strict=False):
            rows += head([(line, cells)])
            if len(rows) == HEAD:
                break
    except DataError:
        if not rows:
            raise
    return rows


def _layout(file: TextFile, separators: str, expected: Sequence[str], given: Header | None) -> tuple[str, Header]:
    """The separator under which the most names are found, and then the most rows are as wide as the header."""
    best, best_score = (separators[0], Header(0, [])), (-1, 0.0, False)
    for separator in separators:
        if not (rows := _sample(file, separator)):
            raise DataError(f"{file.source.path} is empty")
        header = given or find_header(rows, expected)
        below = [cells for line, cells in rows if line >= header.line]
        even = sum(len(cells) == len(header.names) for cells in below) / len(below)
        if not given and not header.matches and header.line > rows[0][0] and (even < 1 or len(below) < 2):
            header = Header(rows[0][0], [cell.strip() for cell in rows[0][1]])  # no title: one column, with commas
        first = header.line == rows[0][0]
        score = (header.matches, (even + first if len(header.names) > 1 else 0), len(header.names) > 1)
        if score > best_score:
            best, best_score = (separator, header), score
    return best


def has_header(file: TextFile, expected: Sequence[str]) -> bool:
    """Whether a .txt file is a table: an expected name among others between tabs, or two as in CSV."""
    rows, wanted = head(_plain_rows(file)), set(map(fold, expected))
    if rows and len(wanted & set(map(fold, re.split('[,;|"]', rows[0][1][0][:1000])))) > 1:
        return True
    return bool(rows) and (header := find_header(rows, expected)).matches > 0 and filled(header.names) > 1


def read_delimited(
    file: TextFile, usual: str, expected: Sequence[str], columns: Sequence[str] | None, separator: str | None
) -> Table:
    """`usual` is the separator that the file's extension promises."""
    path = file.source.path
    if separator is not None:
        separator = "\t" if separator in ("\\t", "tab") else separator
        if len(separator) != 1 or separator in '"\r\n':
            raise DataError(f"{path}: --separator is {separator!r}; it takes one character, such as ';', or 'tab'")
    elif hint := _EXCEL_HINT.fullmatch(next(iter(file), (1, ""))[1]):
        separator = hint[1]
    given = None if columns is None else given_header(file.source, columns)
    chosen, header = _layout(file, separator or usual + SEPARATORS.replace(usual, ""), expected, given)
    if separator is None and len(header.names) == 1 and not (given and chosen == "\t"):
        chosen = _ONE_COLUMN
    if chosen == "\t" and _quotes_are_text(file, header):
        notes = [*file.notes, "its quotes do not enclose cells, so they are kept as text"]
        return read_grid(file.source, lambda: _plain_rows(file), header, expected, notes)
    written = next((cells for line, cells in _sample(file, chosen) if line == header.line), [])
    padded = len(written) > 1 and not written[0].startswith(" ") and all(c.startswith(" ") for c in written[1:])
    if padded:  # typed as `text, label`
        header = header._replace(names=[name.strip('"') for name in header.names])
    return read_grid(file.source, lambda: _quoted_rows(file, chosen, header, padded), header, expected, [*file.notes])
