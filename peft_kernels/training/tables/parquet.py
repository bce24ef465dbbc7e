"""Parquet, a batch at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft_kernels.training.tables.table import MAX_ROW, TOO_LONG, DataError, Row, Source, Table, own_names
from peft_kernels.training.tables.values import Unreadable, typed_row

_BATCH = 64  # rows; each may be a long text that the file holds only once


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"{path} is damaged or is no Parquet file: {error}") from error


def _value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except (ValueError, OverflowError) as error:  # such as a date past the year 9999, or a string that is not UTF-8
        return Unreadable(f"holds a {scalar.type} that cannot be read ({error})")


def _values(column: Any) -> list[Any]:
    import pyarrow as pa

    if pa.types.is_float32(column.type):  # or 0.1 would read as 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    return list(map(_value, column))


def read_parquet(path: Path, expected: Sequence[str]) -> Table:
    source, notes = Source(path, "record"), list[str]()
    with _opened(path) as file:
        names = own_names([name.strip() for name in file.schema_arrow.names], expected, str(path), notes)
        first = 1
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > 4 * MAX_ROW * max(group.num_rows, 1):  # refused before it is unpacked
                raise DataError(f"{source.at(first)} or later: {TOO_LONG}")
            first += group.num_rows

    def read(_: Counter[str]) -> Iterator[Row]:
        with _opened(path) as file:
            batches = file.iter_batches(_BATCH, use_threads=False)
            records = (record for batch in batches for record in zip(*map(_values, batch.columns), strict=True))
            for number, record in enumerate(records, 1):
                yield typed_row(number, dict(zip(names, record, strict=True)))

    return Table(source, names, read, notes)
