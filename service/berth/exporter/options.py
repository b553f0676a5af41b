"""What the user asks of one export: the flags of `berth export`, and the keys of a plan."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from berth.errors import BerthError
from berth.repository.layout import MAX_VERSION, Reference, check_name
from berth.repository.manifest import sha256
from berth.tasks import TASKS

SHORTEST_LIMIT = 8
_FOR_ONNX_FILES = ("inputs", "outputs")


def _split_commas(labels: object) -> object:
    return [label.strip() for label in labels.split(",")] if isinstance(labels, str) else labels


_Names = Annotated[list[str] | None, BeforeValidator(_split_commas)]


class ExportOptions(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
    )

    source: str = Field(min_length=1)
    name: str | None = None
    version: int | None = Field(None, ge=1, le=MAX_VERSION)
    task: str | None = None
    max_length: int | None = Field(None, ge=SHORTEST_LIMIT)
    labels: _Names = None
    multi_label: bool = False
    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    target: Literal["onnx", "tensorrt"] = "onnx"
    validation_file: Path | None = Field(None, alias="validate", strict=False)
    min_agreement: float | None = Field(None, ge=0, le=1)
    tokenizer: str | None = Field(None, min_length=1)
    casing: Literal["cased", "uncased"] | None = None
    inputs: _Names = None
    outputs: _Names = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.precision == "fp32" and (self.validation_file or self.min_agreement is not None):
            raise ValueError("--validate and --min-agreement need --precision fp16 or int8")
        if (self.precision, self.target) == ("int8", "tensorrt"):
            raise ValueError("--precision int8 is for CPUs only. For TensorRT, use fp16")
        return self

    def check(self) -> None:
        """Find what needs no checkpoint to be found, before one is downloaded."""
        if self.task is not None and self.task not in TASKS:
            raise BerthError(f"there is no task {self.task!r}. Tasks: {', '.join(TASKS)}.")
        if self.is_onnx_file and self.task is None:
            raise BerthError(
                f"an ONNX file does not say its task, so give --task: {', '.join(TASKS)}."
            )
        for option in () if self.is_onnx_file else _FOR_ONNX_FILES:
            if getattr(self, option) is not None:
                raise BerthError(f"--{option} is for an ONNX file, and {self.source} is not one.")
        if self.casing and not (self.is_onnx_file or self.tokenizer):
            raise BerthError("--casing is for an ONNX file, or a vocabulary given as --tokenizer.")
        if self.validation_file:
            from berth.files.reading import DataFile  # A server imports this module too.

            DataFile(self.validation_file).check()
        try:
            check_name(self.reference.name)
        except BerthError as error:
            raise BerthError(f"{error} Give one with --name.") from error

    @property
    def is_onnx_file(self) -> bool:
        return self.source.lower().endswith(".onnx") and not Path(self.source).expanduser().is_dir()

    @property
    def reference(self) -> Reference:
        """Where the export goes. The name defaults to the last part of the source."""
        path = Path(os.path.abspath(Path(self.source).expanduser()))
        if self.is_onnx_file:
            default = path.parent.name if path.stem == "model" else path.stem
        else:
            default = path.name if path.is_dir() else self.source.partition("@")[0]
        return Reference(self.name or default.rstrip("/").rpartition("/")[2], self.version)

    @property
    def settings(self) -> dict[str, JsonValue]:
        """The options that shape the exported files, where they differ from their defaults."""
        # A tokenizer counts by its content, in the source's revision.
        elsewhere = {"source", "name", "version", "tokenizer"}
        settings = self.model_dump(exclude=elsewhere, exclude_defaults=True)
        if self.validation_file:
            settings["validation_file"] = f"sha256:{sha256(self.validation_file)}"
        return settings
