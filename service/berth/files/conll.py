"""CoNLL: a word and its tags on each line, and a blank line between sentences."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from berth.errors import BerthError
from berth.files.rows import FileRow

logger = logging.getLogger(__name__)

_DOCUMENT_START = "-DOCSTART-"
_TAG = re.compile(r"O|[BIMELSUW]-\S+")
_COMMENT = re.compile(r"#[ \t]")
# CoNLL-U also lists a contraction, such as 3-4, beside its two words.
_NOT_A_WORD = re.compile(r"\d+[-.]\d+(\t[^\t]*){9}")
_COLUMN_NAME = re.compile(r"id|words?|tokens?|text|form|lemma|pos|chunk|ner?|(\w+_)?(tag|label)s?")
_FEWEST_LINES_OF_O = 5

_Line = tuple[int, list[str]]


def is_preamble(line: str) -> bool:
    is_metadata = bool(_COMMENT.match(line)) and ("=" in line or line.startswith("# id "))
    return line.startswith(_DOCUMENT_START) or is_metadata or _is_header(line)


def tags_in(line: str) -> list[str]:
    cells = _cells(line)
    if len(cells) < 2 or cells[0].count(" ") > 1:
        return []
    return list(filter(_TAG.fullmatch, cells if "\t" in line else cells[-1:]))


def is_conll(top: Sequence[str]) -> bool:
    """Whether these lines look like CoNLL.

    One tag is not enough, since `E-mail` and `Vitamin O` look like tags too.
    """
    lines = [line for line in top if line.strip() and not _COMMENT.match(line)]
    if any(line.startswith(_DOCUMENT_START) for line in lines[:1]):
        return True
    widths = Counter(len(_cells(line)) for line in lines if tags_in(line))
    if 2 * max(widths.values(), default=0) <= len(lines):
        return False
    tags = Counter(tag for line in lines for tag in tags_in(line))
    return (
        tags["O"] >= _FEWEST_LINES_OF_O
        or ("O" in tags and any(tag.isupper() for tag in tags.keys() - {"O"}))
        or any(tag[0] == "B" and f"I{tag[1:]}" in tags for tag in tags)
    )


def read_conll(lines: Iterator[str], numbers: Mapping[str, int]) -> Iterator[FileRow]:
    """Read a row for each sentence.

    `numbers` gives the `text` and `label` columns, counted from 1. They default to the first and
    the last.
    """
    width = 0
    for sentence in _sentences(lines):
        if not width:
            width = Counter(len(cells) for _, cells in sentence).most_common(1)[0][0]
            _check_columns([cells for _, cells in sentence], width, numbers)
        yield _row(sentence, width, numbers)


def _row(sentence: list[_Line], width: int, numbers: Mapping[str, int]) -> FileRow:
    for number, cells in sentence:
        if len(cells) != width:
            typed = "\n".join("\t".join(cells) for _, cells in sentence)
            fault = f"this file has {width} columns, but this line has {len(cells)}"
            return FileRow(f"line {number}", {"text": typed}, fault)
    words, tags = (
        [cells[numbers.get(field, default) - 1] for _, cells in sentence]
        for field, default in (("text", 1), ("label", width))
    )
    labelled = {"ner_tags": tags} if width > 1 else {}
    return FileRow(f"line {sentence[0][0]}", {"text": " ".join(words), "tokens": words, **labelled})


def _check_columns(first: list[list[str]], width: int, numbers: Mapping[str, int]) -> None:
    for field, number in numbers.items():
        if not 1 <= number <= width:
            raise BerthError(f"--{field}-column {number}: the columns are 1 to {width}.")
    if "text" in numbers:
        return
    firsts = [cells[0] for cells in first]
    counts = any(firsts == [str(n + start) for n in range(len(first))] for start in (0, 1))
    are_tags = all(map(_TAG.fullmatch, firsts)) and not _TAG.fullmatch(first[0][-1])
    if (counts and width > 2) or (are_tags and width > 1):
        raise BerthError(
            f"column 1 holds {'numbers' if counts else 'tags'}, not words. "
            f"Choose among columns 1 to {width} with --text-column and --label-column."
        )


def _sentences(lines: Iterator[str]) -> Iterator[list[_Line]]:
    header: list[str] = []

    def is_between(numbered: tuple[int, str]) -> bool:
        number, line = numbered
        if number == 1 and _is_header(line):
            header.extend(_cells(line))
        if header and _cells(line) == header:  # Files that were joined repeat it.
            logger.warning("Line %d is read as the header.", number)
            return True
        return not line.strip() or line.startswith(_DOCUMENT_START)

    for between, group in groupby(enumerate(lines, 1), is_between):
        if between:
            continue
        block = [(number, line) for number, line in group if not _NOT_A_WORD.match(line)]
        width = len(_cells(block[-1][1])) if block else 0
        start = next((i for i, (_, line) in enumerate(block) if not _is_comment(line, width)), None)
        if start is not None:
            yield [(number, _cells(line)) for number, line in block[start:]]


def _is_header(line: str) -> bool:
    return len(names := _cells(line.lower())) > 1 and all(map(_COLUMN_NAME.fullmatch, names))


def _is_comment(line: str, width: int) -> bool:
    """Whether a line is a comment. `#` can also be a word, and then has a word's columns."""
    if not _COMMENT.match(line):
        return False
    return " = " in line or (len(_cells(line)) != width and not tags_in(line))


def _cells(line: str) -> list[str]:
    """Split at tabs or spaces only. Other white space, such as U+00A0, may be part of a word."""
    line = line.rstrip(" \t\r\n")
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return [cell for cell in line.split(" ") if cell]
