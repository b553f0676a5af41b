"""Parquet. Importing this module needs the `parquet` extra."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from berth.errors import BerthError, first_line
from berth.files.rows import Row

try:
    import pyarrow as pa  # type: ignore[import-untyped]
    import pyarrow.parquet as pq  # type: ignore[import-untyped]
except ImportError as error:
    raise BerthError("Parquet needs pyarrow: pip install 'berth-server[parquet]'") from error

_BATCH_ROWS = 1024
_BUFFER_BYTES = 2**20


def read_parquet(path: Path) -> Iterator[Row]:
    rows = (cells for batch in _batches(path) for cells in _with_times_as_text(batch).to_pylist())
    try:
        for number, cells in enumerate(rows, 1):
            yield Row(f"row {number}", cells)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BerthError(f"cannot be read as Parquet: {first_line(error)}") from error


def _batches(path: Path) -> Iterator[Any]:
    # With a buffer, a row group is not read whole.
    with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


def _with_times_as_text(batch: Any) -> Any:
    """Python's own times have no nanoseconds."""
    arrays = [a.cast(pa.string()) if pa.types.is_temporal(a.type) else a for a in batch.columns]
    return pa.record_batch(arrays, names=batch.schema.names)
