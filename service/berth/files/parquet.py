"""Parquet. Importing this module needs the `parquet` extra."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from berth.errors import BerthError, first_line
from berth.extras import missing_extra
from berth.files.journal import Journal
from berth.files.json_text import encoded, to_json
from berth.files.numbering import class_names
from berth.files.rows import Cells, FileRow

try:
    import pyarrow as pa  # type: ignore[import-untyped]
    import pyarrow.parquet as pq  # type: ignore[import-untyped]
except ImportError as error:
    raise missing_extra("parquet", "the file is Parquet") from error

_BATCH_ROWS = 1024
_BUFFER_BYTES = 2**20
_TYPE_CONFLICTS = (pa.ArrowException, OverflowError, UnicodeError)


def read_parquet(path: Path) -> Iterator[FileRow]:
    rows = (cells for batch in _batches(path) for cells in _with_times_as_text(batch).to_pylist())
    try:
        stored = json.loads((pq.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
        names = class_names(stored.get("info", {}).get("features") or {})
        for number, cells in enumerate(rows, 1):
            yield FileRow(f"row {number}", cells, class_names=names)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BerthError(f"cannot be read as Parquet: {first_line(error)}") from error


def write_parquet(path: Path, journal: Journal, added: list[str], source: Path | None) -> None:
    """Write the journal as Parquet. A Parquet `source`'s columns are copied, with their types."""
    names = added if source else [*journal.columns, *added]
    types = _types(journal, names)
    fields = [(_text(name), pa.string() if kind is None else kind) for name, kind in types.items()]
    # The source's metadata holds the names of its classes.
    kept = pq.read_schema(source) if source else pa.schema([])
    schema = pa.schema([*kept, *fields], kept.metadata)
    copied = _batches(source) if source else None
    records = _records(journal)
    with pq.ParquetWriter(path, schema) as writer:
        while True:
            batch = next(copied, None) if copied else None
            if not (rows := list(islice(records, len(batch) if batch else _BATCH_ROWS))):
                return
            arrays = [_array([row.get(name) for row in rows], types[name]) for name in names]
            writer.write(pa.record_batch([*(batch.columns if batch else ()), *arrays], schema))


def _records(journal: Journal) -> Iterator[Cells]:
    return (cells | added for cells, added in journal.entries(json.loads))


def _types(journal: Journal, names: list[str]) -> dict[str, Any]:
    """The type that holds all of each column's cells, or None where only text can."""
    types = dict.fromkeys(names, pa.null())
    records = _records(journal)
    while rows := list(islice(records, _BATCH_ROWS)):
        for name in (name for name in names if types[name] is not None):
            try:
                kinds = (types[name], pa.array([row.get(name) for row in rows]).type)
                schemas = [pa.schema([("cell", kind)]) for kind in kinds]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except _TYPE_CONFLICTS:
                types[name] = None
    # Parquet has no type for an object with no keys.
    return {n: None if t == pa.null() or "struct<>" in str(t) else t for n, t in types.items()}


def _array(cells: list[Any], kind: Any) -> Any:
    if kind is None:
        return pa.array([None if cell is None else _text(cell) for cell in cells], pa.string())
    return pa.array(cells, kind)


def _text(cell: object) -> str:
    return encoded(cell if isinstance(cell, str) else to_json(cell)).decode()


def _batches(path: Path) -> Iterator[Any]:
    # With a buffer, a row group is not read whole.
    with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


def _with_times_as_text(batch: Any) -> Any:
    """Cast time columns to text, since Python's time types would lose nanoseconds."""
    arrays = [a.cast(pa.string()) if pa.types.is_temporal(a.type) else a for a in batch.columns]
    return pa.record_batch(arrays, names=batch.schema.names)
