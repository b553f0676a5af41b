"""CSV and TSV."""

import csv
import logging
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Self

from berth.errors import BerthError, clip
from berth.files.columns import Columns, column_flag, listed
from berth.files.header import LONGEST_CELL, TOP_LINES, Header, find_header, number_columns
from berth.files.rows import FileRow
from berth.files.tools import is_a_tools_header

logger = logging.getLogger(__name__)


def read_delimited(
    lines: Iterator[str], columns: Columns, usual_delimiter: str
) -> Iterator[FileRow]:
    top = list(islice(lines, TOP_LINES))
    if not (found := find_header(top, columns, usual_delimiter)):
        return
    index, header = found
    records = _Records(chain(top[index:], lines), index + 1, header)
    names = records.read() or header.names
    hint = " If the file has no header, add --no-header." if columns.has_flags else ""
    try:
        if not is_a_tools_header(names := _names(names), columns):
            columns.find(names)
    except BerthError as error:
        raise BerthError(f"{error}{'' if columns.fit(names) else hint}") from error
    _check_numbered_columns(names, columns, index + 1)
    yield from _rows_under_headers(records, names, columns)


def read_headerless(
    lines: Iterator[str], columns: Columns, usual_delimiter: str
) -> Iterator[FileRow]:
    top = list(islice(lines, TOP_LINES))
    if not (header := number_columns(top, usual_delimiter)):
        return
    alias = ["text"] if header.names == ["1"] and "text" not in columns.given else []
    columns.find(header.names + alias)
    records = _Records(chain(top, lines), 1, header)
    for cells in records.filled():
        row = _row(records, cells, header.names, "a usual row")
        row.fields = row.cells | dict.fromkeys(alias, row.cells["1"])
        yield row


def _names(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    # One column may have no name, as the index that pandas writes.
    names = [
        name if name.strip() or name not in cells[:index] else f"column {index + 1}"
        for index, name in enumerate(cells)
    ]
    for name, count in Counter(names).items():
        if count > 1:
            raise BerthError(f"{count} columns are named {clip(name)!r}. Give each its own name.")
    return names


def _check_numbered_columns(names: list[str], columns: Columns, line: int) -> None:
    """Refuse `--text-column 1` if the "header" may be a data row that holds a 1."""
    filled = [name.strip() for name in names if name.strip()]
    if any(filled == [str(first + n) for n in range(len(filled))] for first in (0, 1)):
        return  # pandas numbers the columns that have no names.
    for field, name in columns.given.items():
        if name.isdecimal() and int(name) <= len(names):
            raise BerthError(
                f"{column_flag(field)} {name} may be a column's place, or its name in line {line} "
                f"({listed(names)}). Add --no-header, or give the column a name that is no number."
            )


def _rows_under_headers(
    records: "_Records", names: list[str], columns: Columns
) -> Iterator[FileRow]:
    """Read each row under its latest header, since files joined with `cat` have several."""
    known = set(map(str.casefold, names)) - {""}
    for cells in records.filled():
        if len(known.intersection(map(str.casefold, cells))) > 1 and columns.fit(cells):
            logger.warning("Line %d is another header. It applies to the rows below.", records.line)
            names = _names(cells)
            continue
        row = _row(records, cells, names, "the header")
        if cells == names:
            row.fault = "a second header, or a text that equals the header. Remove the line"
        yield row


def _row(records: "_Records", cells: list[str], names: list[str], standard: str) -> FileRow:
    fault = records.fault
    if not fault and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
        mark = repr(records.header.delimiter) if len(cells) > len(names) else "a line break"
        fault = (
            f"{standard} has {len(names)} cells, but this row has {len(cells)}. "
            f"Put quotes around a cell that holds {mark}"
        )
    return FileRow(f"line {records.line}", dict(zip(names, cells, strict=False)), fault)


class _Records:
    """Reads records so that a stray quote spoils only its own line, not the lines after it."""

    def __init__(self, lines: Iterator[str], first_line: int, header: Header) -> None:
        self.header = header
        self.line = first_line
        """Where the latest record starts."""
        self.fault: str | None = None
        self._lines = lines
        self._taken: list[str] = []
        self._put_back: deque[str] = deque()
        self._reader = csv.reader(
            self, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self._taken.append(self._put_back.popleft() if self._put_back else next(self._lines))
        return self._taken[-1]

    def filled(self) -> Iterator[list[str]]:
        """The records that are not blank."""
        return (cells for cells in iter(self.read, None) if any(map(str.strip, cells)))

    def read(self) -> list[str] | None:
        self.line += len(self._taken)
        self._taken.clear()
        self.fault = None
        try:
            cells = next(self._reader, None)
        except csv.Error as error:
            if "limit" in str(error) and len(self._taken) == 1:
                self.fault = f"a cell is over the limit of {LONGEST_CELL} characters"
            elif self.header.delimiter != "\t":  # Much TSV, such as GLUE's, has no quoting.
                self.fault = 'a quoted cell does not end at its quote. Write "" for a quote in it'
            return self._first_line_as_typed()
        return self._first_line_as_typed() if self._joins_whole_lines() else cells

    def _joins_whole_lines(self) -> bool:
        """Whether two stray quotes in TSV have met across lines that are each a full row."""
        tabs = len(self.header.names) - 1
        if len(self._taken) < 2 or self.header.delimiter != "\t" or not tabs:
            return False
        return all(line.count("\t") == tabs for line in (self._taken[0], self._taken[-1]))

    def _first_line_as_typed(self) -> list[str]:
        self._put_back.extendleft(reversed(self._taken[1:]))
        del self._taken[1:]
        return self._taken[0].rstrip("\r\n").split(self.header.delimiter)
