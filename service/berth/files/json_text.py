"""JSON in which a number stays as it was typed."""

import base64
from datetime import date, time
from decimal import Decimal

import simplejson

from berth.errors import clip


class _AsTyped(Decimal):
    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _as_text(value: object) -> str:
    """Serialize the cell types that Parquet has and JSON lacks, such as bytes and dates."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)


# This decoder passes over the byte-order marks inside files that were joined with `cat`.
from_json = simplejson.JSONDecoder(parse_float=_AsTyped, allow_nan=True).decode

to_json = simplejson.JSONEncoder(
    ensure_ascii=False,
    ignore_nan=True,
    skipkeys=True,  # A cell that pandas printed may have a tuple as a key.
    encoding=None,  # type: ignore[arg-type]  # Or bytes would be taken for text.
    default=_as_text,
).encode


def shown(cell: object) -> str:
    """A cell for a message: a text in quotes, and anything else as JSON."""
    return repr(clip(cell, 40)) if isinstance(cell, str) else clip(to_json(cell), 40)


def encoded(text: str) -> bytes:
    """Encode as UTF-8, and write a lone surrogate as its JSON escape."""
    return text.encode(errors="backslashreplace")
