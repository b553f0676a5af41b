"""Numbers and lists from cells, which in CSV are all text."""

import ast
import json
import math
import re
import warnings
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from berth.errors import BerthError
from berth.files.json_text import shown

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# numpy prints a list with no commas, and Python would read its strings as one.
_NUMPY_STRINGS = re.compile(r"""\[(\s*('[^']*'|"[^"]*")){2,}\]""")


@dataclass(frozen=True)
class Verdict:
    """An annotator's yes or no to one label, which says nothing of the other labels."""

    label: str | int
    holds: bool


def as_number(cell: object) -> float | None:
    """The cell as a finite number, or None."""
    if isinstance(cell, str):
        cell = cell.strip().replace("\N{MINUS SIGN}", "-")
        if not _NUMBER.fullmatch(cell):
            return None
    elif not isinstance(cell, int | float | Decimal):
        return None
    # Through text, so that a number past the largest float is infinite, and raises nothing.
    number = float(cell if isinstance(cell, bool) else str(cell))
    return number if math.isfinite(number) else None


def as_whole(cell: object) -> int | None:
    number = as_number(cell)
    return int(number) if number is not None and number.is_integer() else None


def as_place(cell: object) -> int | None:
    """A whole number, with false as 0 and true as 1. None for anything else."""
    if isinstance(cell, str) and (word := cell.strip().lower()) in ("false", "true"):
        return int(word == "true")
    return as_whole(cell)


def as_text(cell: object) -> str:
    """One spelling of a plain cell, so that -1, -1.0 and "-1" are the same."""
    return str(cell).strip() if (number := as_whole(cell)) is None else str(number)


def is_null(cell: object) -> bool:
    """Whether a cell is null, which pandas holds as NaN."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def as_score(cell: object) -> float:
    if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell := cell.strip()):
        if _THOUSANDS_OR_DECIMALS.fullmatch(cell):
            raise BerthError(f"the comma in {cell!r} may mark thousands or decimals. Use a point")
        cell = cell.replace(",", ".")
    if (number := as_number(cell)) is None:
        raise BerthError(f"the score {shown(cell)} is not a number")
    return number


def unpacked(cell: object) -> Any:
    """The list or object in a cell, written as JSON or as pandas writes it; or else the cell."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    if _NUMPY_STRINGS.fullmatch(text) or re.match(r"\{'\w+': array\(", text):
        raise BerthError(f"{shown(cell)} is a printed numpy array. Save the data as JSON Lines")
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, list | dict) else cell
    return cell


def chosen(cell: object) -> Any:
    """Like `unpacked`, with Label Studio's choices and ratings and spaCy's `cats` as lists."""
    value = unpacked(cell)
    match value[0] if isinstance(value, list) and len(value) == 1 else value:
        case {"choices": list(choices)}:
            return choices
        case {"rating": number} | {"number": number}:
            return [number]
        case dict(cats) if all(as_place(flag) in (0, 1) for flag in cats.values()):
            names = [name for name, flag in cats.items() if as_place(flag)]
            return Verdict(next(iter(cats)), False) if len(cats) == 1 and not names else names
    return value


def only(cell: object) -> Any:
    """Unwrap a list of one label, as labelling tools write it. An empty list gives None."""
    value = chosen(cell)
    return next(iter(value), None) if isinstance(value, list) and len(value) < 2 else cell
