"""JSON Lines, and JSON that holds an array of objects."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from peft_kernels.training.tables.table import MAX_COLUMNS, MAX_DEPTH, TOO_WIDE, DataError, Row, Source, Table, fold
from peft_kernels.training.tables.text import TextFile
from peft_kernels.training.tables.values import Unreadable, typed_row


class _Repeats(dict[str, Any]):
    """An object that has a key twice, of which a dict keeps the last value only."""

    pairs: list[tuple[str, Any]]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        content = _Repeats(content)
        content.pairs = pairs
    return content


def _integer(digits: str) -> int | str:
    """Python neither reads nor writes an int of thousands of digits."""
    return digits if 0 < sys.get_int_max_str_digits() < len(digits) else int(digits)


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_int=_integer, strict=False)  # a bare tab is unambiguous


def _decode(source: Source, line: int, text: str) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        cause = f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        raise source.error(line + error.lineno - 1, cause) from error
    except RecursionError as error:
        where = source.at(line) + " or later" * ("\n" in text.rstrip())
        raise DataError(f"{where}: values are nested deeper than the limit of {MAX_DEPTH} levels") from error


def _is_lines(file: TextFile, promised: bool) -> bool:
    """Each kind is often saved with the other's extension."""
    first = list(islice((line for _, line in file.pieces() if line.strip()), 2))
    if not first:
        raise DataError(f"{file.source.path} is empty")
    if promised and first[0].strip() != "{":
        return not first[0].lstrip().startswith("[") or (len(first) > 1 and first[0].rstrip().endswith("]"))
    return len(first) > 1 and all(line.lstrip().startswith("{") for line in first) and first[0].endswith("}\n")


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and (item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"})


def _array(file: TextFile, expected: Sequence[str], notes: list[str]) -> list[Any]:
    path = file.source.path
    content = _decode(file.source, 1, "".join(piece for _, piece in file.pieces()))
    if isinstance(content, list):
        return content
    if isinstance(content, _Repeats):
        key = Counter(key for key, _ in content.pairs).most_common(1)[0][0]
        raise DataError(f"{path}: the outer object has the key {key!r} twice")
    if isinstance(content, dict):
        arrays = [key for key, value in content.items() if isinstance(value, list) and dict in map(type, value)]
        wanted = set(map(fold, expected))
        if any(fold(key) in wanted and any(map(_is_turn, content[key])) for key in arrays):
            return [content]  # one chat; rows may sit under "messages" too, but are no turns
        if any(fold(key) in wanted and not isinstance(content[key], dict) for key in content.keys() - set(arrays)):
            if all(isinstance(value, list) for value in content.values()) and "tokens" not in map(fold, content):
                raise DataError(f"{path} holds an array for each column; save it with an object for each row")
            if not arrays:
                return [content]
        if len(arrays) > 1:
            raise DataError(f"{path} holds several arrays of rows ({', '.join(arrays[:10])}); save each in a file")
        if arrays:
            notes += [f"the rows are those under {arrays[0]!r}"] * (len(content) > 1)
            return content[arrays[0]]
    raise DataError(f'{path} holds no array of objects, such as [{{"text": "...", "label": "..."}}]')


def _table(source: Source, records: Callable[[], Iterable[tuple[int, Any]]], notes: list[str]) -> Table:
    names: dict[str, str] = {}  # the first spelling of each

    @lru_cache(MAX_COLUMNS)
    def column(key: str) -> str:
        return names.setdefault(fold(key), key.strip())

    def named(line: int, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise source.error(line, 'this is no object, such as {"text": "...", "label": "..."}')
        values: dict[str, Any] = {}
        for key, value in record.pairs if isinstance(record, _Repeats) else record.items():
            values[column(key)] = Unreadable("is given by two keys") if column(key) in values else value
        if len(names) > MAX_COLUMNS:
            raise source.error(line, TOO_WIDE)
        return values

    for line, record in records():  # a column may first appear in the last record
        named(line, record)
    if not names:
        raise DataError(f"{source.path} holds no rows")

    def read(_: Counter[str]) -> Iterator[Row]:
        return (typed_row(line, dict.fromkeys(names.values()) | named(line, record)) for line, record in records())

    return Table(source, list(names.values()), read, notes)


def read_json(file: TextFile, lines_promised: bool, expected: Sequence[str]) -> Table:
    source, notes = file.source, list(file.notes)
    if _is_lines(file, lines_promised):
        return _table(source, lambda: ((n, _decode(source, n, line.rstrip() or "{}")) for n, line in file), notes)
    array = _array(file, expected, notes)
    return _table(Source(source.path, "record"), lambda: enumerate(array, 1), notes)
