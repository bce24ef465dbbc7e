"""A sheet of an Excel workbook. No formula is computed: its saved result is read."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from peft_kernels.training.tables.grid import Line, SheetCell, find_header, given_header, head, read_grid
from peft_kernels.training.tables.table import DataError, Source, Table
from peft_kernels.training.tables.values import as_json, as_text

MAX_UNPACKED = 4 << 30  # bytes
MAX_EXPANSION, _SMALL = 200, 32 << 20  # real sheets unpack to about 10 times their size; small ones may do as they like
MAX_SHEET_ROWS = 1 << 20  # Excel's own
_ESCAPE = re.compile("_x(00[01][0-9A-F])_")  # how Excel saves a control character


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())  # zipfile reads no more than is declared
    if unpacked > (limit := min(MAX_UNPACKED, max(_SMALL, MAX_EXPANSION * path.stat().st_size))):
        raise DataError(f"{path} unpacks to {unpacked:,} bytes, past the limit of {limit:,}; save it as CSV")


@contextmanager
def _opened(path: Path, *, formulas: bool = False) -> Iterator[Any]:
    import openpyxl

    try:
        _check_size(path)
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles and the like, which a save would lose
                book = openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
            with closing(book):
                yield book
    except DataError:
        raise
    except Exception as error:  # openpyxl has no error of its own for damage
        raise DataError(f"{path} is damaged, has a password, or is no xlsx workbook: {error}") from error


def _cell(cell: Any) -> SheetCell:
    value = cell.value
    if isinstance(value, str):
        value = text = as_text(_ESCAPE.sub(lambda match: chr(int(match[1], 16)), value))
    elif type(value) is bool:
        text = str(value).upper()  # as in the CSV that Excel saves
    else:
        shown = float(f"{value:.15g}") if type(value) is float else value  # the digits that Excel shows
        text = as_text(shown)
        if type(shown) in (int, float) and shown % 1 == 0 and re.fullmatch("00+", cell.number_format):
            value = text = "-" * (shown < 0) + str(abs(int(shown))).zfill(len(cell.number_format))  # a code, as 007
    read = SheetCell(text)
    read.value = as_json(value) if text else None
    if cell.data_type == "e":
        read.fault = f"holds the error {text}"
    return read


def _rows(source: Source, sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some writers state too few rows, and the rest would be lost
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > MAX_SHEET_ROWS:
            raise source.error(number, f"the sheet has more rows than the limit of {MAX_SHEET_ROWS:,}")
        yield number, cells


def _source(path: Path, sheet: str) -> Source:
    return Source(path, f"sheet {sheet!r}, row")


def _lines(path: Path, sheet: str) -> Iterator[Line]:
    source = _source(path, sheet)
    # openpyxl gives formulas or their results, and only both tell a missing result from an empty cell.
    with _opened(path) as results, _opened(path, formulas=True) as formulas:
        typed_rows, caught_up, typed = _rows(source, formulas[sheet]), 0, ()
        for number, cells in _rows(source, results[sheet]):
            line = list(map(_cell, cells))
            for place, cell in enumerate(cells):
                if cell.value is None and cell.data_type != "str" and hasattr(cell, "coordinate"):
                    while caught_up < number:
                        caught_up, typed = next(typed_rows)
                    if typed[place].data_type == "f":
                        line[place].fault = "holds a formula with no saved result"
            yield number, [*line]


def read_xlsx(path: Path, expected: Sequence[str], columns: Sequence[str] | None, sheet: str | None) -> Table:
    with _opened(path) as book:
        titles = [each.title for each in book.worksheets]
        chosen = [title for title in titles if sheet is None or title.strip().casefold() == sheet.strip().casefold()]
        if sheet is not None and not chosen:
            raise DataError(f"{path}: --sheet is {sheet!r}, but the sheets are {', '.join(map(repr, titles))}")
        heads = {
            title: rows
            for title in chosen
            if (rows := head((n, list(map(_cell, cells))) for n, cells in _rows(_source(path, title), book[title])))
        }
    if not heads:
        raise DataError(f"{path} is empty" if sheet is None else f"{path}: sheet {sheet!r} is empty")
    given = None if columns is None else given_header(Source(path), columns)
    headers = {title: given or find_header(rows, expected) for title, rows in heads.items()}
    meant = [title for title, header in headers.items() if header.matches] or list(headers)
    if len(meant) > 1:
        raise DataError(f"{path} has rows in the sheets {', '.join(map(repr, meant))}; choose one with --sheet")
    title = meant[0]
    notes = [f"read sheet {title!r}, the only one with the expected columns"] * (len(heads) > 1)
    return read_grid(_source(path, title), lambda: _lines(path, title), headers[title], expected, notes)
