"""JSON Lines, and JSON that holds an array of objects."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from peft_kernels.training.tables.table import (
    EMPTY,
    MAX_COLUMNS,
    TOO_DEEP,
    TOO_WIDE,
    Cell,
    DataError,
    Row,
    Source,
    Table,
    fold,
)
from peft_kernels.training.tables.text import TextFile
from peft_kernels.training.tables.values import as_cell

Records = Callable[[Counter[str]], Iterator[tuple[int, Any]]]


class _Repeats(dict[str, Any]):
    """An object that has `key` twice, of which a dict keeps the last value only."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) == len(pairs):
        return content
    repeats = _Repeats(content)
    repeats.key = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return repeats


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)  # a tab within a string is unambiguous


def _decode(source: Source, line: int, text: str) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        cause = f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        raise source.error(line + error.lineno - 1, cause) from error
    except (RecursionError, ValueError) as error:
        cause = TOO_DEEP if isinstance(error, RecursionError) else "a number has thousands of digits; put it in quotes"
        later = " or later" * ("\n" in text.rstrip())
        raise DataError(f"{source.at(line)}{later}: {cause}") from error


def _is_lines(file: TextFile, promised: bool) -> bool:
    """Each kind is often saved with the other's extension."""
    first = list(islice((line for _, line in file.pieces() if line.strip()), 2))
    if not first:
        raise DataError(f"{file.source.path} is empty")
    if promised:
        return not first[0].lstrip().startswith("[") or (len(first) > 1 and first[0].rstrip().endswith("]"))
    return len(first) > 1 and all(line.lstrip().startswith("{") for line in first) and first[0].endswith("}\n")


def _array(file: TextFile, expected: Sequence[str], notes: list[str]) -> list[Any]:
    path = file.source.path
    content = _decode(file.source, 1, "".join(piece for _, piece in file.pieces()))
    if isinstance(content, list):
        return content
    if isinstance(content, _Repeats):
        raise DataError(f"{path}: the outer object has the key {content.key!r} twice")
    if isinstance(content, dict):
        arrays = [key for key, value in content.items() if isinstance(value, list) and dict in map(type, value)]
        wanted = set(map(fold, expected))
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


def _table(source: Source, records: Records, notes: list[str]) -> Table:
    names: dict[str, str] = {}  # the first spelling of each

    @lru_cache(MAX_COLUMNS)
    def column(key: str) -> str:
        return names.setdefault(fold(key), key.strip())

    def named(line: int, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise source.error(line, 'this is no object, such as {"text": "...", "label": "..."}')
        values = {column(key): value for key, value in record.items()}
        if len(names) > MAX_COLUMNS:
            raise source.error(line, TOO_WIDE)
        if isinstance(record, _Repeats) or len(values) < len(record):
            key = record.key if isinstance(record, _Repeats) else Counter(map(column, record)).most_common(1)[0][0]
            raise source.error(line, f"two keys are named {key!r}; give each a name of its own")
        return values

    for line, record in records(Counter()):  # a column may first appear in the last record
        named(line, record)
    if not names:
        raise DataError(f"{source.path} holds no rows")

    def read(counts: Counter[str]) -> Iterator[Row]:
        for line, record in records(counts):
            values = named(line, record)
            try:
                cells: dict[str, Cell] = {name: as_cell(values.get(name)) for name in names.values()}
                for text in (*values, *cells.values()):
                    ("".join(text) if isinstance(text, list) else text or "").encode()
            except UnicodeEncodeError as error:
                half = ascii(error.object[error.start])
                raise source.error(line, f"{half} is half of a character; remove it or add the other half") from error
            except ValueError as error:
                raise source.error(line, str(error)) from error
            yield Row(line, cells)

    return Table(source, list(names.values()), read, notes)


def read_json(file: TextFile, lines_promised: bool, expected: Sequence[str]) -> Table:
    def lines(counts: Counter[str]) -> Iterator[tuple[int, Any]]:
        for number, line in file:
            if line.strip():
                yield number, _decode(file.source, number, line)
            else:
                counts[EMPTY] += 1

    notes = list(file.notes)
    if _is_lines(file, lines_promised):
        return _table(file.source, lines, notes)
    array = _array(file, expected, notes)
    return _table(Source(file.source.path, "record"), lambda _: enumerate(array, 1), notes)
