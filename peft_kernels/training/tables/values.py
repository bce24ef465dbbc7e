"""Typed values, as JSON holds them and as the text that a CSV file would hold for them."""

import datetime
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from peft_kernels.training.tables.table import MAX_DEPTH, Cell, Row


class Unreadable(NamedTuple):
    """Stands for a value, so that only a caller who needs it has to stop."""

    cause: str


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "backslashreplace")
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for an empty cell
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def as_json(value: Any, depth: int = 0) -> Any:
    """What JSON has no type for becomes text."""
    if isinstance(value, (dict, list, tuple)):
        if depth == MAX_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            return {key: as_json(item, depth + 1) for key, item in value.items()}
        return [as_json(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return as_text(value) or None
    return value if value is None or isinstance(value, (str, int, float)) else as_text(value)


def _as_cell(value: Any) -> Cell:
    nested = (dict, list, tuple)
    if not isinstance(value, nested):
        return as_text(value) or None
    if isinstance(value, list) and not any(item is None or isinstance(item, nested) for item in value):
        return [as_text(item) for item in value]
    return json.dumps(value, ensure_ascii=False, default=as_text)


def typed_row(line: int, record: Mapping[str, Any]) -> Row:
    cells, values, faults = dict.fromkeys(record), dict.fromkeys(record), {}
    for name, value in record.items():
        if isinstance(value, Unreadable):
            faults[name] = value.cause
            continue
        try:
            values[name], cell = as_json(value), _as_cell(value)
            ("".join(cell) if isinstance(cell, list) else cell or "").encode()
            cells[name] = cell
        except RecursionError:
            faults[name] = f"holds values nested deeper than the limit of {MAX_DEPTH} levels"
        except UnicodeEncodeError as error:
            faults[name] = f"holds {error.object[error.start]!a}, which is half of a character"
    return Row(line, cells, values, faults)
