"""Reading the examples' data."""

import csv
import sys
from pathlib import Path


def rows_of(path: Path, cells: int, quoted: bool = True) -> list[list[str]]:
    """Of a CSV or a TSV file, without empty ones."""
    delimiter, quoting = "\t" if path.suffix == ".tsv" else ",", csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in filter(any, reader := csv.reader(file, delimiter=delimiter, quoting=quoting)):
                if len(row) != cells or not all(row):
                    sys.exit(f"{path}, line {reader.line_num}: expected {cells} filled cells, and found {row}")
                rows.append(row)
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        sys.exit(f"cannot read {path} as a UTF-8 table: {error}")
    return rows


def rows_under(path: Path, *header: str) -> list[list[str]]:
    rows = rows_of(path, len(header))
    if rows[:1] != [list(header)] or len(rows) < 2:
        sys.exit(f"{path} must have the columns {', '.join(header)}, and a row under them")
    return rows[1:]
