"""Parquet, a batch at a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft_kernels.training.tables.table import MAX_ROW, TOO_LONG, DataError, Row, Source, Table, check_names
from peft_kernels.training.tables.values import as_cell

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


def _values(column: Any) -> list[Any]:
    import pyarrow as pa

    if pa.types.is_float32(column.type):  # or 0.1 would read as 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist()


def read_parquet(path: Path) -> Table:
    source = Source(path, "record")
    with _opened(path) as file:
        names = [name.strip() for name in file.schema_arrow.names]
        first = 1
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            if group.total_byte_size > 4 * MAX_ROW * max(group.num_rows, 1):  # refused before it is unpacked
                raise DataError(f"{source.at(first)} or later: {TOO_LONG}")
            first += group.num_rows
    check_names(names, str(path))

    def read(_: Counter[str]) -> Iterator[Row]:
        with _opened(path) as file:
            batches = file.iter_batches(_BATCH, use_threads=False)
            records = (record for batch in batches for record in zip(*map(_values, batch.columns), strict=True))
            for number, record in enumerate(records, 1):
                try:
                    cells = dict(zip(names, map(as_cell, record), strict=True))
                except ValueError as error:
                    raise source.error(number, str(error)) from error
                yield Row(number, cells)

    return Table(source, names, read, [])
