"""JSON Lines, and JSON: a list of rows, or SQuAD's tree."""

import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import Any

import ijson  # type: ignore[import-untyped]

from berth.errors import BerthError, first_line
from berth.files.json_text import encoded, from_json
from berth.files.rows import FileRow

ROWS_UNDER_DATA = re.compile(r'\s*\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[\s*\{')

_LINES_TO_THE_ROWS = 50
_DEEPEST = 100
_TOO_DEEP = f"nested deeper than the limit of {_DEEPEST} levels"
# The C parser turns half of a surrogate pair into a question mark.
_STREAMING = ijson.get_backend("python")


def read_json_lines(lines: Iterator[str]) -> Iterator[FileRow]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = _unpaired(from_json(line))
        except (ValueError, ArithmeticError, RecursionError):
            record = None
        if not isinstance(record, dict):
            yield FileRow(f"line {number}", {}, "not JSON Lines, which has an object per line")
        elif line.count("[") + line.count("{") > _DEEPEST and _nests_deeper(record, _DEEPEST):
            yield FileRow(f"line {number}", {}, _TOO_DEEP)
        else:
            yield FileRow(f"line {number}", record)


def _unpaired(record: object) -> object:
    """A row as an object, if it is one of spaCy's pairs: `[text, {"entities": ...}]`."""
    match record:
        case [str(text), dict(annotations)]:
            return {"text": text, **annotations}
    return record


def _nests_deeper(value: object, levels: int) -> bool:
    """Whether `value` nests deeper than `levels`, which could overflow the stack on writing."""
    if not isinstance(value, list | dict):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return not levels or any(_nests_deeper(part, levels - 1) for part in parts)


def read_json(pieces: Iterator[str]) -> Iterator[FileRow]:
    number = 0
    try:
        for number, record in enumerate(_records(pieces), 1):
            cells = {"text": record} if isinstance(record, str) else _unpaired(record)
            if isinstance(cells, dict):
                yield FileRow(f"row {number}", cells)
            else:
                yield FileRow(f"row {number}", {}, "neither an object nor a string")
    except (ijson.JSONError, ArithmeticError) as error:
        place = f" after row {number}" if number else ""
        raise BerthError(f"not valid JSON{place}: {first_line(error)}") from error


def _records(pieces: Iterator[str]) -> Iterator[Any]:
    start = "".join(islice(dropwhile(str.isspace, pieces), _LINES_TO_THE_ROWS))
    stream = ijson.from_iter(map(encoded, chain([start], pieces)))
    if start.lstrip().startswith("["):
        prefix = "item"
    else:
        prefix = "data.item" if ROWS_UNDER_DATA.match(start) else ""
    events = _shallow(_STREAMING.basic_parse(stream, multiple_values=True))
    for record in _STREAMING.items(_STREAMING.parse(events), prefix):
        is_article = isinstance(record, dict) and "paragraphs" in record and "text" not in record
        yield from _questions(record) if is_article else [record]


def _shallow(events: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Refuse deep nesting, since the parser's memory grows with the square of the depth."""
    depth = 0
    for event in events:
        depth += event[0].startswith("start_") - event[0].startswith("end_")
        if depth > _DEEPEST:
            raise BerthError(f"{_TOO_DEEP}.")
        yield event


def _questions(article: dict[str, Any]) -> list[dict[str, Any]]:
    title = {"title": article["title"]} if "title" in article else {}
    try:
        return [
            {**title, "context": paragraph["context"], **question}
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError) as error:
        raise BerthError(
            'not in SQuAD\'s shape, where each of "paragraphs" has a "context" and "qas".'
        ) from error
