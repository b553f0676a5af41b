"""The `threshold` option: a minimum confidence for all labels, or one for each label."""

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
    """Validate as one type, since pydantic would report an error for each member of the union."""
    return (_BY_LABEL if isinstance(value, dict) else _NUMBER).validate_python(value)


Threshold = Annotated[Confidence | dict[str, Confidence], BeforeValidator(_checked)]


def for_each(labels: Sequence[str], threshold: Threshold | None, default: float) -> list[float]:
    """Each label's threshold. A label for which `threshold` has no value gets `default`."""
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
    """Refuse names that are not in `labels`. Names in `also` are accepted, but are not listed."""
    offered = dict.fromkeys(labels)
    known = {*offered, *also}
    if unknown := [repr(clip(name)) for name in dict.fromkeys(named) if name not in known]:
        raise InvalidRequestError(
            f"{owner} has no label {clip(', '.join(unknown), 500)}. "
            f"Labels: {clip(', '.join(offered), 500)}.",
            field=field,
        )
