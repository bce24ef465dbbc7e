"""Typed values, as the text that a CSV file would hold for them."""

import datetime
import json
import math
from typing import Any

from peft_kernels.training.tables.table import MAX_DEPTH, TOO_DEEP, Cell

_NESTED = (dict, list, tuple)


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


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, _NESTED)]):
            return
    raise ValueError(TOO_DEEP)


def as_cell(value: Any) -> Cell:
    """Raises a ValueError that lacks the place."""
    if not isinstance(value, _NESTED):
        return as_text(value) or None
    if isinstance(value, list) and not any(item is None or isinstance(item, _NESTED) for item in value):
        return [as_text(item) for item in value]
    _check_depth(value)
    return json.dumps(value, ensure_ascii=False, default=as_text)
