"""Writing rows as JSON Lines or CSV, into a file that appears whole or not at all."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from peft_kernels.atomic import replacing
from peft_kernels.training.tables.table import DataError, check_names

_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def _csv_cell(value: Any) -> str:
    as_json = isinstance(value, (bool, list, tuple, dict))
    text = "" if value is None else json.dumps(value, ensure_ascii=False) if as_json else str(value)
    return f"'{text}" if text.startswith(_FORMULA) and not _NUMBER.fullmatch(text) else text


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error.strerror}") from error


@contextmanager
def writing(path: str | os.PathLike[str], columns: Sequence[str]) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that writes a row of JSON values; an absent column is empty. `path` is replaced on success."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".csv"):
        raise DataError(f"{path}: the extension names no format that is written; use .jsonl, .ndjson or .csv")
    check_names(columns, str(path))
    known, count = set(columns), 0

    def write(row: Mapping[str, Any]) -> None:
        nonlocal count
        count += 1
        if unknown := row.keys() - known:
            raise DataError(f"{path}, row {count}: {sorted(unknown)} are not among the columns {list(columns)}")
        values = {name: row.get(name) for name in columns}
        with _reported(path):
            try:
                if suffix == ".csv":
                    csv.writer(file).writerow(map(_csv_cell, values.values()))
                else:
                    file.write(json.dumps(values, ensure_ascii=False, allow_nan=False) + "\n")
            except (TypeError, ValueError) as error:
                raise DataError(f"{path}, row {count} cannot be written: {error}") from error

    with ExitStack() as stack:  # so that an OSError of the caller's is not put down to this file
        with _reported(path):
            if path.exists() and not path.is_file():
                raise DataError(f"{path} is a folder or a device, not a file")
            # Half of a character goes out as the JSON escape that it came in as.
            new = stack.enter_context(replacing(path))
            file = new.open("w", encoding="utf-8", errors="backslashreplace", newline="")
            if suffix == ".csv":
                csv.writer(file).writerow(map(_csv_cell, columns))
        try:
            yield write
            with _reported(path):
                file.close()
                stack.close()
        finally:
            with suppress(OSError):  # a full disk fails again here, and would hide the first error
                file.close()
