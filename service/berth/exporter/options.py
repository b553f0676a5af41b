"""What the user asks of one export: by flags, by the keys of a plan, or by keywords."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from berth.errors import BerthError
from berth.options import Option
from berth.repository.layout import MAX_VERSION, Reference, check_name
from berth.repository.manifest import sha256
from berth.tasks import TASKS, AnyTask

SHORTEST_LIMIT = 8
_FOR_ONNX_FILES = ("inputs", "outputs")


def _split_commas(labels: object) -> object:
    return [label.strip() for label in labels.split(",")] if isinstance(labels, str) else labels


PathLike = str | os.PathLike[str]
Names = Sequence[str] | None
_NameList = Annotated[list[str] | None, BeforeValidator(_split_commas)]

_model, _precision = partial(Option, group="Model"), partial(Option, group="Precision and target")
_tokenizer, _onnx = partial(Option, group="Tokenizer"), partial(Option, group="An ONNX file")


class _Declared(BaseModel):
    """The export options, with the types that a caller may give."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
    )

    task: Annotated[
        str | None, _model(f"One of {', '.join(TASKS)}. Default: read from the checkpoint.")
    ] = None
    name: Annotated[
        str | None, _model("The model's name in the repository. Default: the last part of SOURCE.")
    ] = None
    version: Annotated[
        int | None,
        _model("The version's number. Default: the next number."),
        Field(ge=1, le=MAX_VERSION),
    ] = None
    stage: Annotated[
        bool, _model("Publish the version, but do not make it live. See berth promote.")
    ] = False
    max_length: Annotated[
        int | None,
        _model("The most tokens that the model reads at once. Default: the checkpoint's limit."),
        Field(ge=SHORTEST_LIMIT),
    ] = None
    labels: Annotated[
        Names, _model("The label names, in the order of the model's outputs.", metavar="A,B")
    ] = None
    multi_label: Annotated[
        bool, _model("Score each label independently, so that several can apply.")
    ] = False
    route: Annotated[
        str | None,
        _model(
            "Export one route of a sentence-transformers Router, such as query.", metavar="NAME"
        ),
    ] = None
    precision: Annotated[
        Literal["fp32", "fp16", "bf16", "int8"],
        _precision("fp32 (the default), fp16, bf16 or int8."),
    ] = "fp32"
    recheck: Annotated[
        bool, _precision("With int8: run an input again in fp32 if its answer is a close call.")
    ] = False
    target: Annotated[
        Literal["onnx", "tensorrt"],
        _precision("onnx (the default), or tensorrt to also build a TensorRT plan on a GPU."),
    ] = "onnx"
    validation_file: Annotated[
        PathLike | None,
        _precision(
            "A file of your own texts, on which a reduced precision must agree with fp32.",
            metavar="FILE",
        ),
    ] = Field(default=None, alias="validate")
    min_agreement: Annotated[
        float | None,
        _precision(
            "The share of answers that must equal fp32's, 0 to 1. Default: set by the task."
        ),
        Field(ge=0, le=1),
    ] = None
    tokenizer: Annotated[
        PathLike | None,
        _tokenizer("The tokenizer's hub id, folder or file. Default: the model's folder."),
    ] = None
    casing: Annotated[
        Literal["cased", "uncased"] | None,
        _tokenizer("cased or uncased, if the tokenizer is only a vocabulary file."),
    ] = None
    inputs: Annotated[
        Names,
        _onnx(
            "The role of each graph input, in order, such as input_ids,attention_mask.",
            metavar="A,B",
        ),
    ] = None
    outputs: Annotated[
        Names,
        _onnx("The graph output to serve. For question answering: START,END.", metavar="A[,B]"),
    ] = None
    defaults: Mapping[str, Any] | None = None
    prompts: Mapping[str, str | None] | None = None


class ExportArguments(_Declared):
    """The keywords of `berth.export`. Those with an `Option` are the flags of `berth export`."""

    repo: PathLike | None = None
    if_changed: Annotated[bool, Option("Do nothing if the newest version is up to date.")] = False


class ExportOptions(_Declared):
    """The validated options of one export, or of one [[models]] table in a plan file."""

    source: str = Field(min_length=1)
    labels: _NameList = None
    validation_file: Path | None = Field(default=None, alias="validate", strict=False)
    tokenizer: str | None = Field(default=None, min_length=1)
    inputs: _NameList = None
    outputs: _NameList = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.precision == "fp32" and (self.validation_file or self.min_agreement is not None):
            raise ValueError("--validate and --min-agreement need --precision fp16, bf16 or int8")
        if self.recheck and self.precision != "int8":
            raise ValueError("--recheck needs --precision int8")
        if (self.precision, self.target) == ("int8", "tensorrt"):
            raise ValueError("--precision int8 is for CPUs only. For TensorRT, use fp16")
        if (self.precision, self.target) == ("bf16", "tensorrt"):
            raise ValueError("--precision bf16 is for --backend torch. For TensorRT, use fp16")
        return self

    def check(self) -> None:
        """Refuses invalid options before the checkpoint is downloaded."""
        if self.task is not None and self.task not in TASKS:
            raise BerthError(f"there is no task {self.task!r}. Tasks: {', '.join(TASKS)}.")
        if self.task:
            self.check_task(TASKS[self.task])
        if self.is_onnx_file and self.task is None:
            raise BerthError(
                f"an ONNX file does not say its task, so give --task: {', '.join(TASKS)}."
            )
        for option in () if self.is_onnx_file else _FOR_ONNX_FILES:
            if getattr(self, option) is not None:
                raise BerthError(f"--{option} is for an ONNX file, and {self.source} is not one.")
        if self.route is not None and self.is_onnx_file:
            raise BerthError("--route is for a sentence-transformers folder, not an ONNX file.")
        if self.casing and not (self.is_onnx_file or self.tokenizer):
            raise BerthError("--casing is for an ONNX file, or a vocabulary given as --tokenizer.")
        if self.validation_file:
            from berth.files.reading import DataFile  # A server imports this module too.

            DataFile(self.validation_file).check()
        try:
            check_name(self.reference.name)
        except BerthError as error:
            raise BerthError(f"{error} Give one with --name.") from error

    def check_task(self, task: type[AnyTask]) -> None:
        if self.recheck and not task.has_margin:
            able = ", ".join(name for name, other in TASKS.items() if other.has_margin)
            raise BerthError(
                f"--recheck needs a discrete answer, and {task.name} has none. It is for {able}."
            )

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
        # --tokenizer is left out because its content is hashed into the source's revision.
        elsewhere = {"source", "name", "version", "stage", "tokenizer", "defaults", "prompts"}
        settings = self.model_dump(exclude=elsewhere, exclude_defaults=True)
        if self.validation_file:
            settings["validation_file"] = f"sha256:{sha256(self.validation_file)}"
        return settings
