"""CSV and TSV."""

import csv
import logging
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Self

from berth.errors import BerthError, clip
from berth.files.columns import Columns
from berth.files.header import LONGEST_CELL, TOP_LINES, Header, find_header, number_columns
from berth.files.rows import FileRow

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
        columns.find(names := _names(names))
    except BerthError as error:
        raise BerthError(f"{error}{'' if columns.fit(names) else hint}") from error
    # In a file with no header, --text-column 1 may meet a row whose label is 1.
    if any(name.isdecimal() for name in columns.given.values()):
        logger.warning("Line %d is read as the header.%s", index + 1, hint)
    yield from _rows(records, names, "the header")


def read_headerless(
    lines: Iterator[str], columns: Columns, usual_delimiter: str
) -> Iterator[FileRow]:
    top = list(islice(lines, TOP_LINES))
    if not (header := number_columns(top, usual_delimiter)):
        return
    alias = ["text"] if header.names == ["1"] and "text" not in columns.given else []
    columns.find(header.names + alias)
    for row in _rows(_Records(chain(top, lines), 1, header), header.names, "a usual row"):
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


def _rows(records: "_Records", names: list[str], standard: str) -> Iterator[FileRow]:
    while (cells := records.read()) is not None:
        if not any(map(str.strip, cells)):
            continue
        fault = records.fault
        if not fault and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
            mark = repr(records.header.delimiter) if len(cells) > len(names) else "a line break"
            fault = (
                f"{standard} has {len(names)} cells, and this row {len(cells)}. "
                f"A cell with {mark} needs quotes"
            )
        yield FileRow(f"line {records.line}", dict(zip(names, cells, strict=False)), fault)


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
