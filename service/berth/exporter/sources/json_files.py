"""The small JSON files that come with a model."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from berth.decoding import read_text
from berth.errors import BerthError, invalid

T = TypeVar("T")


def read_json(kind: type[T], path: Path, absent: str | None = None) -> T:
    """Parses a JSON file as `kind`. `absent` is the JSON to use if the file does not exist."""
    content = absent if absent and not path.exists() else read_text(path)
    try:
        return TypeAdapter(kind).validate_json(content)
    except ValidationError as error:
        raise BerthError(f"{path} is invalid or not supported: {invalid(error)}.") from error
