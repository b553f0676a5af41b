"""`berth.export`"""

import os
from collections.abc import Sequence
from typing import Literal

from pydantic import ValidationError

from berth.errors import BerthError
from berth.exporter import export as exporter
from berth.exporter.options import ExportOptions
from berth.library.environment import repository_at


def export(
    source: str | os.PathLike[str],
    *,
    repo: str | os.PathLike[str] | None = None,
    task: str | None = None,
    name: str | None = None,
    version: int | None = None,
    max_length: int | None = None,
    labels: Sequence[str] | None = None,
    multi_label: bool = False,
    precision: Literal["fp32", "fp16", "int8"] = "fp32",
    target: Literal["onnx", "tensorrt"] = "onnx",
    validate: str | os.PathLike[str] | None = None,
    min_agreement: float | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    casing: Literal["cased", "uncased"] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    if_changed: bool = False,
) -> str:
    """Add a version of a model to `repo`, as `berth export` does. Returns `NAME@VERSION`."""
    given = {
        "source": os.fspath(source),
        "task": task,
        "name": name,
        "version": version,
        "max_length": max_length,
        "labels": _listed(labels),
        "multi_label": multi_label,
        "precision": precision,
        "target": target,
        "validate": validate,
        "min_agreement": min_agreement,
        "tokenizer": None if tokenizer is None else os.fspath(tokenizer),
        "casing": casing,
        "inputs": _listed(inputs),
        "outputs": _listed(outputs),
    }
    try:
        options = ExportOptions.model_validate(given)
    except ValidationError as error:
        raise BerthError.from_validation(error) from None
    return str(exporter.export(repository_at(repo), options, skip_if_current=if_changed))


def _listed(names: Sequence[str] | None) -> list[str] | str | None:
    return names if isinstance(names, str | None) else list(names)
