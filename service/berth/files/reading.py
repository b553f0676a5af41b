"""The one reader of data files. It streams, and a bad row does not stop it."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Protocol, TextIO, TypeVar

from berth.errors import BerthError, clip
from berth.files.columns import Columns
from berth.files.delimited import parse_header, read_delimited
from berth.files.json_rows import ROWS_UNDER_DATA, read_json, read_json_lines
from berth.files.rows import WRONG_ENCODING, Row, encoding_fault

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "lines")
EXTENSIONS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
}

_NOT_READ = {".xlsx", ".xls", ".ods", ".gz", ".zip", ".bz2", ".xz", ".zst", ".arrow"}
_CHUNK = 2**16
_ROWS_TO_FIND_A_GOOD_ONE = 100
_JSON_LIST = re.compile(r'\s*\[\s*(\{|"|\]\s*$|$)')
_JSON_OBJECT = re.compile(r'\s*\{\s*("|\}|$)')


class _Placed(Protocol):
    @property
    def place(self) -> str: ...
    @property
    def fault(self) -> str | None: ...


RowT = TypeVar("RowT", bound=_Placed)


@dataclass(frozen=True)
class DataFile:
    path: Path | None = None
    """None stands for standard input."""
    format: str | None = None
    """If left out: by the extension, or else by the first line."""
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise BerthError(f"--format must be one of: {', '.join(FORMATS)}.")
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise BerthError(f"--encoding: there is no {clip(self.encoding)!r}.") from error

    def __str__(self) -> str:
        return str(self.path or "standard input")

    @property
    def can_be_reread(self) -> bool:
        return self.path is not None and self.path.is_file()

    @property
    def extension(self) -> str:
        return self.path.suffix.lower() if self.path else ""

    @property
    def named_format(self) -> str | None:
        return self.format or EXTENSIONS.get(self.extension)


def read_rows(file: DataFile, columns: Columns) -> Iterator[Row]:
    """Every row that is not blank, in order, with either its `values` or its `fault`."""
    rows = _named(file, _parse(file, columns))
    return unless_all_bad(file, (_with_values(row, columns) for row in rows))


def unless_all_bad(file: DataFile, rows: Iterator[RowT]) -> Iterator[RowT]:
    """A file whose first rows are all bad is the wrong file, and not one with bad rows."""
    top = []
    for row in rows:
        top.append(row)
        if not row.fault:
            yield from top
            yield from rows
            return
        if len(top) == _ROWS_TO_FIND_A_GOOD_ONE:
            break
    if not top:
        raise BerthError(f"{file} has no rows.")
    raise BerthError(f"{file}, {top[0].place}: {top[0].fault}.")


def _with_values(row: Row, columns: Columns) -> Row:
    if not row.fault:
        try:
            row.values = columns.pick(row.cells)
        except BerthError as error:
            row.fault = str(error).removesuffix(".")
    return row


def _named(file: DataFile, rows: Iterator[Row]) -> Iterator[Row]:
    try:
        yield from rows
    except UnicodeError as error:
        raise BerthError(f"{file}: not {file.encoding}. Give another --encoding.") from error
    except BerthError as error:
        raise BerthError(f"{file}: {error}") from error


def _parse(file: DataFile, columns: Columns) -> Iterator[Row]:
    if file.extension in _NOT_READ and not file.format:
        raise BerthError(f"Berth does not read {file.extension}. Give CSV, JSON Lines or Parquet.")
    if file.named_format == "parquet":
        if not file.path:
            raise BerthError("Parquet can be read only from a file.")
        from berth.files.parquet import read_parquet

        file.path.open("rb").close()
        yield from read_parquet(file.path)
        return
    is_utf8 = codecs.lookup(file.encoding).name == "utf-8"
    with open(
        file.path or 0,
        encoding="utf-8-sig" if is_utf8 else file.encoding,
        errors="surrogateescape" if is_utf8 else "strict",
        newline="",
        closefd=bool(file.path),
    ) as stream:
        yield from _parse_text(stream, file, columns)


def _parse_text(stream: TextIO, file: DataFile, columns: Columns) -> Iterator[Row]:
    # A whole JSON file may be one line, so only the start of the first is read here.
    blank = []
    while (start := stream.readline(_CHUNK)).isspace():
        blank.append(start)
    if "\0" in start and (encoding_fault(start) or start.count("\0") > len(start) // 4):
        raise BerthError(f"{WRONG_ENCODING}.")
    format = file.format or _format_of(start, file.named_format, columns)
    if format == "json":
        chunks = iter(lambda: stream.read(_CHUNK), "")
        return read_json(chain([start + stream.read(_CHUNK)], chunks))
    first = start if start.endswith(("\n", "\r")) else start + stream.readline()
    lines = chain(blank, [first], stream)
    if format == "jsonl":
        return read_json_lines(lines)
    if format == "lines":
        return _read_lines(lines)
    return read_delimited(lines, columns, "\t" if format == "tsv" else ",")


def _format_of(start: str, named: str | None, columns: Columns) -> str:
    """JSON and JSON Lines are each often saved under the other's extension."""
    if named in ("csv", "tsv"):
        return named
    if _JSON_LIST.match(start) or start.strip() == "{":
        return "json"
    if ROWS_UNDER_DATA.match(start) and not _is_a_row(start, named, columns):
        return "json"
    if _JSON_OBJECT.match(start):
        return "jsonl"
    if named:
        return named
    return "csv" if columns.count_known(parse_header(start, columns).names) else "lines"


def _is_a_row(line: str, named: str | None, columns: Columns) -> bool:
    row = next(read_json_lines(iter([line])))
    return named == "jsonl" if row.fault else columns.count_known(row.cells) > 0


def _read_lines(lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Row(f"line {number}", {"text": line.rstrip("\r\n")}, encoding_fault(line))
