"""A first pass over a label column, to learn what its numbers mean and what marks "no label"."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from berth.errors import BerthError
from berth.evaluation.examples import Scorer
from berth.evaluation.labels import Labels, folded
from berth.files.cells import as_number, as_place, as_text
from berth.files.rows import FileRow, Numbering

# Written by numpy, pandas, spreadsheets and database dumps, or said in so many words.
_NEVER_CLASSES = {"NaN", "<NA>", "#N/A", "#NA", "\\N", "unlabeled", "unlabelled"}
# The marks that SNLI, ARFF and the UCI data sets use.
_SYMBOLS = {"-", "?"}
# What pandas and R read as missing. Each is also a class somewhere: NA is a region, nan a language.
_WORDS = {"NA", "N/A", "n/a", "None", "NULL", "null", "nan"}
_ANY_CASE = {word.casefold() for word in _WORDS | _NEVER_CLASSES}
# Hugging Face's, and the index that torch's losses ignore.
_NUMBERS = {"-1", "-100"}
# SNLI marks under 2% of its rows. A value on many more is as likely a class.
_RARE_SHARE, _FEW_ROWS = 0.05, 20


def survey(
    source: str, rows: Iterable[FileRow], scorer: Scorer[Any], unlabelled: Sequence[str] | None
) -> set[str]:
    """Teach `scorer.labels` the file's names for numbers, and its marks for "no label".

    `unlabelled` holds the user's own marks, which replace the usual ones. Returns the other values.
    """
    values: Counter[str] = Counter()
    pairs: set[tuple[int, str]] = set()
    latest: Numbering = {}
    for row in rows:
        if not row.fault and "label" in row.values:
            with suppress(BerthError):  # The row is reported when it is read.
                values.update(scorer.values_in(row.values["label"]))
            if row.numbering is not latest:
                pairs.update((latest := row.numbering).items())
    pairs = {(number, name) for number, name in pairs if number >= 0 or not is_mark(name)}
    labels, names = scorer.labels, dict(sorted(pairs))
    # Unless each number has one name of its own, the column holds remarks.
    meanings = {(number, folded(name)) for number, name in pairs}
    if len(meanings) == len(set(map(folded, names.values()))):
        labels.adopt(names)
    if unlabelled is not None:
        labels.missing = frozenset(map(as_text, unlabelled)) - {""}
    else:
        try:
            labels.missing = _missing_marks(values, labels, are_scores=scorer.has_scores)
        except BerthError as error:
            raise BerthError(f"{source}: {error}") from error
    return values.keys() - labels.missing


def is_mark(value: str) -> bool:
    """Whether some tool or data set writes this for "no label"."""
    return value in _SYMBOLS or value in _NUMBERS or value.casefold() in _ANY_CASE


def _missing_marks(values: Counter[str], labels: Labels, *, are_scores: bool) -> frozenset[str]:
    """The marks among all the `values` of a label column. Refuses one that may be a class."""
    marks = {value for value in values if is_mark(value) and not labels.explains(value)}
    others = [value for value in values if value not in marks]
    found = set()
    for mark in sorted(marks):
        if mark in _NUMBERS:
            is_rare = values[mark] <= max(_FEW_ROWS, _RARE_SHARE * values.total())
            is_missing = _is_number_missing(others, labels, are_scores, is_rare)
        else:
            is_missing = are_scores or _is_word_missing(mark, others)
        if is_missing is None:
            raise _unclear(mark, marks, "score" if are_scores else "class")
        if is_missing:
            found.add(mark)
    return frozenset(found)


def _is_word_missing(mark: str, others: list[str]) -> bool | None:
    """Whether a word means "no label". None if the column's other values do not tell."""
    if mark in _SYMBOLS:  # Beside + or !, it is a class.
        return all(any(map(str.isalnum, value)) for value in others)
    are_numbers = all(as_place(value) is not None for value in others)
    return True if mark in _NEVER_CLASSES or (mark in _WORDS and are_numbers) else None


def _is_number_missing(
    others: list[str], labels: Labels, are_scores: bool, is_rare: bool
) -> bool | None:
    """Whether -1 or -100 means "no label". None if that is unclear, as with -1, 0 and 1."""
    numbers = [number for number in map(as_number, others) if number is not None]
    if not numbers or labels.file_has_names:
        return True
    if min(numbers) < 0:  # A scale such as -2 to 2.
        return False
    if are_scores:
        return None if max(numbers) > 1 else False
    if max(numbers) <= 1:
        return None if 0 in numbers else False
    may_be_shifted = max(numbers) == len(labels.numbered) - 2  # The model's places, less one.
    return True if is_rare and 0 in numbers and not may_be_shifted else None


def _unclear(mark: str, marks: set[str], kind: str) -> BerthError:
    def flag(values: set[str]) -> str:
        return f"--unlabelled='{','.join(sorted(values))}'"

    return BerthError(
        f"the label {mark!r} may be a {kind}, or a mark for no label. "
        f"To leave its rows out, give {flag(marks)}. To keep them, give {flag(marks - {mark})}."
    )
