"""A TOML file that lists the models to export."""

import os
import tomllib
from collections import Counter
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from berth.decoding import read_text
from berth.errors import BerthError, invalid
from berth.exporter.options import ExportOptions


class _Plan(BaseModel):
    model_config = ConfigDict(extra="forbid")

    models: list[ExportOptions] = Field(min_length=1)


def read_plan(path: Path) -> list[ExportOptions]:
    try:
        plan = _Plan.model_validate(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise BerthError(f"{path} is not TOML: {error}") from error
    except ValidationError as error:
        raise BerthError(
            f"{path}: {invalid(error)}. "
            "Each [[models]] table has a source, and flags of berth export as its other keys."
        ) from error
    models = [_anchored(options, path.parent) for options in plan.models]
    check_distinct(models)
    return models


def check_distinct(models: list[ExportOptions]) -> None:
    """Refuses two exports with the same name, which would replace each other on every run."""
    for reference, count in Counter(options.reference for options in models).items():
        if count > 1:
            raise BerthError(f"{count} models would be named {reference}. Give each its own name.")


def _anchored(options: ExportOptions, base: Path) -> ExportOptions:
    """Resolves relative paths against `base`, the folder of the plan file."""
    paths: dict[str, object] = {}
    source, tokenizer = options.source, options.tokenizer
    if source.startswith(".") or (base / source).is_dir() or options.is_onnx_file:
        paths["source"] = os.path.abspath(base / os.path.expanduser(source))
    if tokenizer and (tokenizer.startswith(".") or (base / tokenizer).exists()):
        paths["tokenizer"] = os.path.abspath(base / tokenizer)
    if options.validation_file:
        paths["validation_file"] = base / options.validation_file
    return options.model_copy(update=paths)
