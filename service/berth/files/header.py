"""How a table is split into cells, and which line names its columns."""

import csv
import logging
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import mode

from berth.errors import BerthError
from berth.files.columns import Columns, column_flag, listed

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
    """Split at the delimiter that yields the most of the wanted names."""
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
    index = next((index for index in headers if columns.fit(headers[index].names)), None)
    if index is None:  # The likeliest, for the message about the missing column.
        index = max(headers, key=lambda index: columns.count_known(headers[index].names))
    elif index > first:
        # A number is more likely a cell of a file that needs --no-header.
        is_named = not all(map(str.isdecimal, columns.given.values()))
        if not is_named and _may_be_a_row(top, index, headers[index]):
            raise _two_headers(first, index, headers, columns)
        logger.warning("The header is on line %d. The lines above it are skipped.", index + 1)
    return index, headers[index]


def number_columns(top: Sequence[str], usual_delimiter: str) -> Header | None:
    """Number the columns of a headerless table.

    The delimiter is the one that splits most rows into the same number of cells.
    """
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


def _may_be_a_row(top: Sequence[str], index: int, header: Header) -> bool:
    """Whether line `index` is under lines that may be a table's, and not only titles."""
    above = list(csv.reader((x[:LONGEST_CELL] for x in top[:index]), delimiter=header.delimiter))
    filled = [cells for cells in above if not _is_blank("".join(cells))]
    if len(filled) == 1 and _are_names(header.names) and not _are_names(filled[0]):
        return False
    # A blank line sets a title apart, unless the whole file is double-spaced.
    if _is_blank("".join(above[-1])) and not all(map(_is_blank, top[index + 1 : index + 2])):
        return False
    width = len(header.names)
    # A spreadsheet pads a title with empty cells.
    return any(len(cells) >= width and (width == 1 or any(cells[1:])) for cells in above)


def _are_names(cells: Sequence[str]) -> bool:
    return all(cell.strip().isidentifier() for cell in cells if cell)


def _two_headers(
    first: int, later: int, headers: dict[int, Header], columns: Columns
) -> BerthError:
    field, name = next(iter(columns.find(headers[later].names).items()))
    fix = "Remove the lines above the header, or rename its columns."
    if columns.has_flags:
        flag = column_flag(field)
        fix = (
            f"For line {later + 1}, give {flag} {shlex.quote(name)}. "
            f"For line {first + 1}, give {flag} with one of its names. "
            "For neither, add --no-header."
        )
    lines = (f"line {index + 1} ({listed(headers[index].names)})" for index in (first, later))
    return BerthError(f"the header may be {' or '.join(lines)}. {fix}")


def _widths(top: Sequence[str], header: Header) -> Iterator[int]:
    """Each record's number of cells, or 0 where its quoting is invalid for this delimiter."""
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
