"""CSV and TSV."""

import csv
import logging
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Self

from berth.errors import BerthError, clip
from berth.files.columns import Columns
from berth.files.rows import Row, encoding_fault

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20
# This also bounds what a quote that is never closed can hold in memory.
_LONGEST_CELL = 2**24


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter."""


def parse_header(line: str, columns: Columns, usual_delimiter: str = ",") -> Header:
    """With the delimiter that brings out the most of the wanted names."""
    headers = []
    for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS):
        spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced), [])
        headers.append(Header(names, delimiter, spaced))
    return max(headers, key=lambda header: (columns.count_known(header.names), len(header.names)))


def read_delimited(lines: Iterator[str], columns: Columns, usual_delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    headers = {
        number: parse_header(line[:_LONGEST_CELL], columns, usual_delimiter)
        for number, line in enumerate(top, 1)
        if line.strip(f"{_DELIMITERS} \r\n")
    }
    if not headers:
        return
    start = max(headers, key=lambda number: columns.count_known(headers[number].names))
    header = headers[start]
    records = _Records(chain(top[start - 1 :], lines), start, header)
    names = _names(records.read() or header.names)
    if fault := encoding_fault("".join(names)):
        raise BerthError(f"{fault}.")
    columns.find(names)
    if start > min(headers):
        logger.warning("The header is on line %d. What stands above it is not read.", start)
    yield from _rows(records, names)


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


def _rows(records: "_Records", names: list[str]) -> Iterator[Row]:
    while (cells := records.read()) is not None:
        if not any(map(str.strip, cells)):
            continue
        fault = records.fault or encoding_fault("".join(cells))
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            fault = fault or _wrong_width(len(cells), len(names), records.header.delimiter)
        yield Row(f"line {records.line}", dict(zip(names, cells, strict=False)), fault)


def _wrong_width(cells: int, names: int, delimiter: str) -> str:
    mark = repr(delimiter) if cells > names else "a line break"
    return f"the header has {names} cells, and this row {cells}. A cell with {mark} needs quotes"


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
                self.fault = f"a cell is over the limit of {_LONGEST_CELL} characters"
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
