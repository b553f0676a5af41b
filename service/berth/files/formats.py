"""Detects a text file's format, when --format is not given."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, islice

from berth.errors import BerthError
from berth.files import conll, fasttext
from berth.files.columns import Columns, listed
from berth.files.header import parse_header
from berth.files.json_rows import ROWS_UNDER_DATA, read_json_lines

logger = logging.getLogger(__name__)

_JSON_LIST = re.compile(r'\s*\[\s*(\{|"|\[\s*("|$)|\]\s*$|$)')
_JSON_OBJECT = re.compile(r'\s*\{\s*("|\}|$)')
# Names with no space around their delimiter, such as id,review. Prose has spaces.
_HEADER = re.compile(r'("?[^\W\d]\w*"?)?([,;\t]"?[^\W\d]\w*"?)+\s*')
_LINES_AHEAD = 100


def detect_format(
    pieces: Iterator[str], named: str | None, columns: Columns, *, has_header: bool, is_pipe: bool
) -> tuple[str, Iterator[str]]:
    """The format, and all of `pieces` again. `named` is the format of the file's extension."""
    top = []
    while (start := next(pieces, "")).isspace():
        top.append(start)
    top.append(start)
    if named not in ("csv", "tsv") and (format := _by_first_line(start, named, columns)):
        return format, chain(top, pieces)
    if not has_header:
        return named or "csv", chain(top, pieces)
    names = parse_header(start, columns).names
    is_header = columns.count_known(names) > 0
    tags = conll.tags_in(start)
    is_labelled = fasttext.has_label(start) or bool(tags)
    # A pipe's writer may wait for an answer before it sends the next line, such as "An E-mail".
    if is_pipe and tags and not ("\t" in start or any(map(str.isupper, tags))):
        is_labelled = False
    can_read_ahead = not is_pipe or conll.is_preamble(start)
    if is_labelled or (can_read_ahead and not (named or is_header)):
        top += islice(pieces, _LINES_AHEAD)
        if format := _by_labels(top):
            logger.info("The format is %s. Use --format to choose another.", format)
            return format, chain(top, pieces)
    if not (named or is_header) and _HEADER.fullmatch(start):
        raise BerthError(
            f"its first line may be a text, or a header with the columns {listed(names)}. "
            + ("Give --format lines, or --text-column." if columns.has_flags else "Name one text.")
        )
    if is_header and not named and len(names) == 1:
        logger.warning("The first line is read as a header. --format lines reads it as a text.")
    return named or ("csv" if is_header else "lines"), chain(top, pieces)


def _by_labels(top: list[str]) -> str | None:
    if fasttext.is_fasttext(top):
        return "fasttext"
    return "conll" if conll.is_conll(top) else None


def _by_first_line(start: str, named: str | None, columns: Columns) -> str | None:
    """Tell JSON from JSON Lines by content, since each often has the other's extension."""
    if named == "conll":
        return named
    if _JSON_LIST.match(start) and not next(read_json_lines(iter([start]))).fault:
        return "jsonl"  # A pair of a text and its annotations on each line.
    if _JSON_LIST.match(start) or start.strip() == "{":
        return "json"
    if ROWS_UNDER_DATA.match(start) and not _is_a_row(start, named, columns):
        return "json"
    return "jsonl" if _JSON_OBJECT.match(start) else named


def _is_a_row(line: str, named: str | None, columns: Columns) -> bool:
    row = next(read_json_lines(iter([line])))
    return named == "jsonl" if row.fault else columns.count_known(row.cells) > 0
