"""How a table is split into cells, and which line names its columns."""

import csv
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import mode

from berth.errors import BerthError
from berth.files.columns import Columns

logger = logging.getLogger(__name__)

TOP_LINES = 20
# This also bounds what a quote that is never closed can hold in memory.
LONGEST_CELL = 2**24

_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    spaced: bool
    """Whether a space follows each delimiter."""


def parse_header(line: str, columns: Columns, usual_delimiter: str = ",") -> Header:
    """With the delimiter that brings out the most of the wanted names."""
    return max(
        (_split(line, delimiter) for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS)),
        key=lambda h: (columns.fit(h.names), columns.count_known(h.names), len(h.names)),
    )


def find_header(
    top: Sequence[str], columns: Columns, usual_delimiter: str
) -> tuple[int, Header] | None:
    """The first line that has the needed columns, and its index. None if all are blank."""
    headers = {
        index: parse_header(line, columns, usual_delimiter)
        for index, line in enumerate(top)
        if not _is_blank(line)
    }
    if not headers:
        return None
    first = min(headers)
    fitting = next((index for index in headers if columns.fit(headers[index].names)), None)
    if fitting is None:  # The likeliest, for the message about the missing column.
        index = max(headers, key=lambda index: columns.count_known(headers[index].names))
    elif _is_inside_a_table(top[:fitting], headers[fitting]):
        index = first
    else:
        index = fitting
        if index > first:
            logger.warning("The header is on line %d. What stands above it is not read.", index + 1)
    return index, headers[index]


def number_columns(top: Sequence[str], usual_delimiter: str) -> Header | None:
    """For a table with no header: the delimiter is the one that splits its rows alike."""
    if (first := next((line for line in top if not _is_blank(line)), None)) is None:
        return None
    # Texts are full of commas, and have hardly any tabs.
    headers = {delimiter: _split(first, delimiter) for delimiter in "\t,;|"}
    widths = {delimiter: list(_widths(top, header)) for delimiter, header in headers.items()}
    usual = {delimiter: mode(found) for delimiter, found in widths.items()}
    alike = {
        delimiter: share
        for delimiter, found in widths.items()
        if usual[delimiter] > 1 and (share := found.count(usual[delimiter]) / len(found)) > 0.5
    }
    delimiter = max(alike, key=alike.__getitem__, default=usual_delimiter)
    if delimiter == "," and "," in alike and alike[","] == alike.get(";"):
        raise BerthError("its rows can be split at ',' or at ';'. Give it a header line.")
    names = [str(number + 1) for number in range(usual[delimiter] or 1)]
    return replace(headers[delimiter], names=names)


def _split(line: str, delimiter: str) -> Header:
    spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    reader = csv.reader([line[:LONGEST_CELL]], delimiter=delimiter, skipinitialspace=spaced)
    return Header(next(reader, []), delimiter, spaced)


def _is_blank(line: str) -> bool:
    return not line.strip(f"{_DELIMITERS} \r\n")


def _is_inside_a_table(above: Sequence[str], header: Header) -> bool:
    """Under two full rows, a line that has the wanted names is one more row, and not a header."""

    def filled(cells: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in cells)

    rows = (_split(line, header.delimiter).names for line in above[-2:])
    return sum(filled(cells) >= filled(header.names) for cells in rows) == 2


def _widths(top: Sequence[str], header: Header) -> Iterator[int]:
    """Of each record. One whose quotes do not suit the delimiter has none."""
    reader = csv.reader(
        (line[:LONGEST_CELL] for line in top if not _is_blank(line)),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        strict=header.delimiter != "\t",
    )
    for _ in top:
        try:
            yield from map(len, islice(reader, 1))
        except csv.Error:
            yield 0
