"""fastText: a text on each line, in which any word that starts with `__label__` is a label."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from berth.errors import BerthError, clip
from berth.files.rows import FileRow

_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_LABEL_IN_A_TABLE = re.compile(r"__label__[^\s,;|]*[,;|]\S*")
# doccano writes this format as a CSV of one column, with its comments after the text.
_QUOTED = '"__label__'
_COMMENT = " __comment__"


def has_label(line: str) -> bool:
    """Whether a line starts or ends with a label. One in the middle is more likely text."""
    words = line.split() or [""]
    return line.startswith(_QUOTED) or any(_LABEL.match(words[end]) for end in (0, -1))


def is_fasttext(top: Sequence[str]) -> bool:
    lines = [line for line in top if line.strip()]
    if 2 * sum(map(has_label, lines)) <= len(lines):
        return False
    if joined := next(filter(None, map(_LABEL_IN_A_TABLE.search, lines)), None):
        raise BerthError(
            f"{clip(joined[0])!r} may be one label, or two cells of a table. "
            "Give --format fasttext, or --format csv with --no-header."
        )
    return True


def read_fasttext(lines: Iterator[str]) -> Iterator[FileRow]:
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if line.startswith(_QUOTED):
            line = _unquoted(number, chain([line], (more for _, more in numbered)))
        if line.strip():
            line, _, comment = line.partition(_COMMENT)
            cells = {"text": _LABEL.sub("", line).strip(), "label": _LABEL.findall(line)}
            yield FileRow(
                f"line {number}", cells | ({"comment": comment.strip()} if comment else {})
            )


def _unquoted(number: int, lines: Iterator[str]) -> str:
    try:
        [line] = next(csv.reader(lines, strict=True))
    except (csv.Error, ValueError) as error:
        raise BerthError(f"line {number} starts with a quote, and does not end at one.") from error
    return line
