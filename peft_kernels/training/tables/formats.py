"""Which reader a file gets, and which options that reader takes."""

import os
from collections.abc import Sequence
from pathlib import Path

from peft_kernels.training.tables.conll import looks_like_conll, read_conll
from peft_kernels.training.tables.delimited import has_header, read_delimited
from peft_kernels.training.tables.parquet import read_parquet
from peft_kernels.training.tables.records import read_json
from peft_kernels.training.tables.table import DataError, Table
from peft_kernels.training.tables.text import TextFile, read_lines
from peft_kernels.training.tables.xlsx import read_xlsx

_DELIMITED = ("columns", "encoding", "separator")
_OPTIONS: dict[str, tuple[str, ...]] = {
    ".csv": _DELIMITED,
    ".tsv": _DELIMITED,
    ".txt": _DELIMITED,  # Excel's name for TSV
    ".jsonl": ("encoding",),
    ".ndjson": ("encoding",),
    ".json": ("encoding",),
    ".parquet": (),
    ".xlsx": ("columns", "sheet"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), ("encoding",)),
}


def open_table(
    path: str | os.PathLike[str],
    *,
    expected: Sequence[str] = ("text", "label"),
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Open a file of rows, in the format that its extension names.

    `expected` are names that the caller will look for, any of which helps to find the header under a title.
    `columns` names the columns of a file that has no header.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        if not path.is_file():
            raise DataError(f"{path} is a folder or a pipe, not a file" if path.exists() else f"{path} does not exist")
        path.open("rb").close()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from error
    if suffix not in _OPTIONS:
        raise DataError(f"{path}: the extension names no format that is read; use one of {', '.join(_OPTIONS)}")
    for name, value in {"columns": columns, "encoding": encoding, "separator": separator, "sheet": sheet}.items():
        if value is not None and name not in _OPTIONS[suffix]:
            raise DataError(f"{path}: --{name} does not apply to a {suffix} file")
    if suffix == ".parquet":
        return read_parquet(path, expected)
    if suffix == ".xlsx":
        return read_xlsx(path, expected, columns, sheet)
    file = TextFile(path, encoding)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return read_json(file, suffix != ".json", expected)
    if _OPTIONS[suffix] != _DELIMITED:
        return read_conll(file, expected)
    if suffix != ".csv" and columns is None and separator is None:
        if looks_like_conll(file, expected):
            return read_conll(file, expected)
        if suffix == ".txt" and not has_header(file, expected):
            return read_lines(file)
    return read_delimited(file, "," if suffix == ".csv" else "\t", expected, columns, separator)
