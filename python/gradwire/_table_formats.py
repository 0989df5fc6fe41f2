"""Reads one column of a Parquet or Arrow file, a batch of rows at a time."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from gradwire._documents import Document, check_field, document_of

_BATCH_ROWS = 256


def read_parquet(path: Path, file: io.BufferedReader, field: str) -> Iterator[Document]:
    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    check_field(table.schema_arrow.names, field, str(path))
    # The reader holds on to all that it has read, so each group of rows gets one of its own.
    batches = (
        batch
        for group in range(table.num_row_groups)
        for batch in table.iter_batches(_BATCH_ROWS, [group], [field], use_threads=False)
    )
    return _documents(path, batches, field)


def read_arrow(path: Path, file: io.BufferedReader, field: str) -> Iterator[Document]:
    """Arrow's file format and its stream format, which `datasets` writes, share one extension."""
    if file.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(file)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        table = batches = pyarrow.ipc.open_stream(file)
    check_field(table.schema.names, field, str(path))
    return _documents(path, batches, field)


def _documents(
    path: Path, batches: Iterable[pyarrow.RecordBatch], field: str
) -> Iterator[Document]:
    row = 0
    for batch in batches:
        column = batch.column(field)
        column.validate(full=True)  # the offsets of a damaged file could point anywhere
        for first in range(0, len(column), _BATCH_ROWS):
            for value in column.slice(first, _BATCH_ROWS).to_pylist():
                row += 1
                yield document_of(value, field, f"{path}, row {row}")
