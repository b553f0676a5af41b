"""The `threshold` option: one least confidence for every label, or one for each."""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from berth.errors import InvalidRequestError, clip
from berth.tasks.base import Confidence, Text

_STRICT = ConfigDict(strict=True, allow_inf_nan=False)
_NUMBER: TypeAdapter[float] = TypeAdapter(Confidence, config=_STRICT)
_BY_LABEL: TypeAdapter[dict[str, float]] = TypeAdapter(
    Annotated[dict[Text, Confidence], Field(fail_fast=True)], config=_STRICT
)


def _checked(value: object) -> object:
    """A union would report a fault under the name of each of its types."""
    return (_BY_LABEL if isinstance(value, dict) else _NUMBER).validate_python(value)


Threshold = Annotated[Confidence | dict[str, Confidence], BeforeValidator(_checked)]


def for_each(labels: Sequence[str], threshold: Threshold | None, default: float) -> list[float]:
    """A label that an object leaves out gets `default`, as if no threshold had been given."""
    if isinstance(threshold, dict):
        return [threshold.get(label, default) for label in labels]
    return [default if threshold is None else threshold] * len(labels)


def named_in(threshold: Threshold | None) -> Collection[str]:
    return threshold if isinstance(threshold, dict) else ()


def refuse_unknown(
    field: str,
    named: Iterable[str],
    labels: Iterable[str],
    *,
    also: Iterable[str] = (),
    owner: str = "the model",
) -> None:
    """`also` are names that pass, but that the message does not offer."""
    offered = dict.fromkeys(labels)
    known = {*offered, *also}
    if unknown := [repr(clip(name)) for name in dict.fromkeys(named) if name not in known]:
        raise InvalidRequestError(
            f"{owner} has no label {clip(', '.join(unknown), 500)}. "
            f"Labels: {clip(', '.join(offered), 500)}.",
            field=field,
        )
