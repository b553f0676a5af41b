"""The small JSON files that come with a model."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from berth.decoding import read_text
from berth.errors import BerthError, invalid

T = TypeVar("T")


def read_json(kind: type[T], path: Path, absent: str | None = None) -> T:
    """`absent` is the JSON that stands in for a file that is not there."""
    content = absent if absent and not path.exists() else read_text(path)
    try:
        return TypeAdapter(kind).validate_json(content)
    except ValidationError as error:
        raise BerthError(f"Berth cannot honour {path}: {invalid(error)}.") from error
