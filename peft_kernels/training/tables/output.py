"""Writing rows as JSON Lines or CSV, into a file that appears whole or not at all."""

import csv
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from peft_kernels.training.tables.table import Cell, DataError, check_names

_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def _csv_cell(value: Cell | float) -> str:
    text = "" if value is None else json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
    return f"'{text}" if text.startswith(_FORMULA) and not _NUMBER.fullmatch(text) else text


@contextmanager
def _reported(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{path} cannot be written: {error.strerror}") from error


@contextmanager
def writing(
    path: str | os.PathLike[str], columns: Sequence[str]
) -> Iterator[Callable[[Mapping[str, Cell | float]], None]]:
    """Gives a function that writes one row, in which an absent column is empty. `path` is replaced on success."""
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".csv"):
        raise DataError(f"{path}: the extension names no format that is written; use .jsonl, .ndjson or .csv")
    check_names(columns, str(path))
    with _reported(path):
        target = Path(os.path.realpath(path))  # a link stays one
        if target.exists() and not target.is_file():
            raise DataError(f"{path} is a folder or a device, not a file")
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".peft_kernels_writing_{uuid.uuid4().hex}")
        file = temporary.open("x", encoding="utf-8", newline="")
    table, known, count = csv.writer(file), set(columns), 0

    def write(row: Mapping[str, Cell | float]) -> None:
        nonlocal count
        count += 1
        if unknown := row.keys() - known:
            raise DataError(f"{path}, row {count}: {sorted(unknown)} are not among the columns {list(columns)}")
        values = {name: row.get(name) for name in columns}
        with _reported(path):
            try:
                if suffix == ".csv":
                    table.writerow(map(_csv_cell, values.values()))
                else:
                    file.write(json.dumps(values, ensure_ascii=False, allow_nan=False) + "\n")
            except ValueError as error:
                raise DataError(f"{path}, row {count} cannot be written: {error}") from error

    try:
        if suffix == ".csv":
            table.writerow(map(_csv_cell, columns))
        yield write
        with _reported(path):
            file.flush()
            os.fsync(file.fileno())
            file.close()
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
    finally:
        with suppress(OSError):  # a full disk fails again here, and would hide the first error
            file.close()
        temporary.unlink(missing_ok=True)
