"""The one reader of data files. It streams, and a bad row does not stop it."""

import csv
import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Protocol, TypeVar

from berth.errors import BerthError, clip
from berth.files.captured import Snapshot
from berth.files.columns import Columns
from berth.files.conll import read_conll
from berth.files.delimited import read_delimited, read_headerless
from berth.files.fasttext import read_fasttext
from berth.files.formats import detect_format
from berth.files.header import LONGEST_CELL
from berth.files.json_rows import read_json, read_json_lines
from berth.files.numbering import numbering_of
from berth.files.rows import FileRow, InputChangedError, UnlabelledError
from berth.files.text import read_pieces, whole_lines
from berth.files.tools import with_tool_fields
from berth.files.tools.capture import with_capture_notes

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "conll", "fasttext", "lines")
EXTENSIONS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
}
"""The extensions of the formats that Berth both reads and writes."""

CONLL_EXTENSIONS = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes"}
NOT_READ = {".xlsx", ".xls", ".ods", ".gz", ".zip", ".bz2", ".xz", ".zst", ".arrow", ".spacy"}
_ROWS_TO_FIND_A_GOOD_ONE = 100
_ROWS_BETWEEN_CHECKS = 256


class _Placed(Protocol):
    @property
    def place(self) -> str: ...
    @property
    def fault(self) -> str | None: ...
    @property
    def is_unlabelled(self) -> bool: ...


RowT = TypeVar("RowT", bound=_Placed)


@dataclass(frozen=True)
class DataFile:
    path: Path | None = None
    """None stands for standard input."""
    format: str | None = None
    """If None, the format is detected from the extension or the first lines."""
    encoding: str = "utf-8"
    has_header: bool = True
    """Without a header, the columns are named 1, 2, 3 and so on."""
    _first_stamp: object = field(init=False, repr=False, compare=False)
    captured: Snapshot | None = field(default=None, init=False, repr=False, compare=False)
    """A snapshot, for the files of `berth serve --capture`, which may still be growing."""

    def __post_init__(self) -> None:
        if self.path and self.format in (None, "jsonl") and self.encoding == "utf-8":
            object.__setattr__(self, "captured", Snapshot.of(self.path))
        object.__setattr__(self, "_first_stamp", self._stamp())
        if self.format not in (None, *FORMATS):
            raise BerthError(f"--format must be one of: {', '.join(FORMATS)}.")
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError) as error:
            raise BerthError(
                f"--encoding: there is no encoding {clip(self.encoding)!r}."
            ) from error

    def __str__(self) -> str:
        return str(self.path or "standard input")

    @property
    def can_be_reread(self) -> bool:
        return bool(self.captured or (self.path and self.path.is_file()))

    @property
    def extension(self) -> str:
        return self.path.suffix.lower() if self.path else ""

    @property
    def named_format(self) -> str | None:
        usual = "conll" if self.extension in CONLL_EXTENSIONS else EXTENSIONS.get(self.extension)
        return self.format or usual

    def check(self) -> None:
        """Refuse a file that cannot be read to its end, before any work is spent on its start."""
        if self.captured:
            with _named(self):
                self.captured.check()
            return
        if self.path and (self.path.is_dir() or not self.path.exists() or self.can_be_reread):
            self.path.open("rb").close()  # A named pipe must be opened only once.
        with _named(self):
            _check_kind(self)
            if self.can_be_reread and self.named_format != "parquet":
                deque(read_pieces(self.path, self.encoding), 0)

    def check_unchanged(self) -> None:
        """Refuse a file that has changed since this object was made: its rows may be a mix."""
        if not (self.captured.is_intact if self.captured else self._stamp() == self._first_stamp):
            raise InputChangedError(
                f"{self} changed while it was being read. Start again when nothing writes to it."
            )

    def is_at(self, path: Path) -> bool:
        """Whether `path` is this very file, which a shell may have made standard input."""
        return path.exists() and os.path.samestat(path.stat(), os.stat(self.path or 0))

    def _stamp(self) -> tuple[int, int, int] | None:
        """A regular file's inode, size and modification time. None for a pipe or a missing file."""
        try:
            found = os.stat(self.path or 0)
        except OSError:
            return None
        is_regular = stat.S_ISREG(found.st_mode)
        return (found.st_ino, found.st_size, found.st_mtime_ns) if is_regular else None


def read_rows(file: DataFile, columns: Columns) -> Iterator[FileRow]:
    """Every row that is not blank, in order, with either its `values` or its `fault`."""
    return unless_all_bad(file, _watched(file, _rows(file, columns)))


def unless_all_bad(file: DataFile, rows: Iterator[RowT]) -> Iterator[RowT]:
    """Yield the rows, but refuse the file if its first rows are all bad or none has a label."""
    bad: list[RowT] = []
    first_unlabelled = None
    for row in rows:
        if not row.fault:
            yield from chain(bad, [row], rows)
            return
        if row.is_unlabelled:  # Any number of these may stand above the labelled rows.
            first_unlabelled = first_unlabelled or row
            yield row
            continue
        bad.append(row)
        if len(bad) == _ROWS_TO_FIND_A_GOOD_ONE:
            break
    if bad:
        raise BerthError(f"{file}, {bad[0].place}: {bad[0].fault}.")
    if first_unlabelled:
        raise no_labels(str(file), first_unlabelled)
    raise BerthError(f"{file} has no rows.")


def no_labels(source: str, first: _Placed) -> UnlabelledError:
    return UnlabelledError(f"no row of {source} has a label. In {first.place}: {first.fault}.")


def with_values(rows: Iterator[FileRow], columns: Columns) -> Iterator[FileRow]:
    """Each row with the cells that `columns` asks for, or with the fault that prevents it."""
    for row in with_tool_fields(rows, columns):
        if not row.fault:
            fields = row.cells if row.fields is None else row.fields
            try:
                row.values = columns.pick(fields)
                if column := columns.column_of("label", fields):
                    row.numbering = numbering_of(row, column)
            except BerthError as error:
                row.fault = str(error).removesuffix(".")
                row.is_unlabelled = isinstance(error, UnlabelledError)
        yield row


def _watched(file: DataFile, rows: Iterator[FileRow]) -> Iterator[FileRow]:
    try:
        for number, row in enumerate(rows):
            # A change is the likeliest cause of a torn row, and the better message.
            if row.fault or not number % _ROWS_BETWEEN_CHECKS:
                file.check_unchanged()
            yield row
    except BerthError:
        file.check_unchanged()
        raise
    file.check_unchanged()


@contextmanager
def _named(file: DataFile) -> Iterator[None]:
    try:
        yield
    except BerthError as error:
        raise BerthError(f"{file}: {error}") from error


def _check_kind(file: DataFile) -> None:
    if file.extension in NOT_READ and not file.format:
        raise BerthError(f"Berth does not read {file.extension}. Give CSV, JSON Lines or Parquet.")
    if file.named_format == "parquet" and not file.path:
        raise BerthError("Parquet can be read only from a file.")
    if not file.has_header and file.named_format in ("json", "jsonl", "parquet"):
        raise BerthError("--no-header is for CSV and TSV.")


def _rows(file: DataFile, columns: Columns) -> Iterator[FileRow]:
    with _named(file):
        _check_kind(file)
        rows, columns = _parse(file, columns)
        yield from with_capture_notes(with_values(rows, columns), columns)


def _parse(file: DataFile, columns: Columns) -> tuple[Iterator[FileRow], Columns]:
    """The rows, and the columns that are still to be found in them."""
    if file.captured:
        return file.captured.rows(), columns
    if file.path and file.named_format == "parquet":
        from berth.files.parquet import read_parquet

        file.path.open("rb").close()
        return read_parquet(file.path), columns
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    format, pieces = file.format, read_pieces(file.path, file.encoding)
    if not format:
        is_pipe = not file.can_be_reread
        format, pieces = detect_format(
            pieces, file.named_format, columns, has_header=file.has_header, is_pipe=is_pipe
        )
    if format == "json":
        return read_json(pieces), columns
    lines = whole_lines(pieces)
    if format == "conll":
        if columns.joins:
            raise BerthError("CoNLL has one column of words. Give --text-column once.")
        given = {key: columns.given.get(key, "") for key in ("text", "label")}
        numbers = {key: int(name) for key, name in given.items() if name.isdecimal()}
        return read_conll(lines, numbers), columns.without(numbers)
    if format in ("csv", "tsv"):
        read = read_delimited if file.has_header else read_headerless
        return read(lines, columns, "\t" if format == "tsv" else ","), columns
    readers = {"jsonl": read_json_lines, "fasttext": read_fasttext, "lines": _read_lines}
    return readers[format](lines), columns


def _read_lines(lines: Iterator[str]) -> Iterator[FileRow]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield FileRow(f"line {number}", {"text": line.rstrip("\r\n")})
