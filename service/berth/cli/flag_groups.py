"""The flags of the commands that run a model on a file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berth.backends.settings import BackendOptions
from berth.cli.flags import DEFAULT_REPO, Repo
from berth.engine.settings import Settings
from berth.errors import BerthError, InvalidRequestError, clip, under_flag
from berth.options import Option
from berth.repository.layout import Repository

if TYPE_CHECKING:
    from berth.files.reading import DataFile
    from berth.library.pending import Pending

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="NAME[@VERSION]",
        help=(
            "A model in the repository. A hub id or a folder works too, and is not added "
            "to the repository."
        ),
    ),
]
_Column = Annotated[
    str | None,
    Option("The name of that column. Default: a column with a usual name.", metavar="NAME"),
]


@dataclass(frozen=True)
class FileFlags:
    group = "Input file"

    format: Annotated[
        str | None,
        Option(
            "csv, tsv, jsonl, json, parquet, conll, fasttext or lines. "
            "Default: by extension or first lines."
        ),
    ] = None
    encoding: Annotated[str, Option("The input's text encoding, such as cp1252 or utf-16.")] = (
        "utf-8"
    )
    no_header: Annotated[
        bool, Option("The file has no header line. Its columns are named 1, 2, 3 and so on.")
    ] = False
    text_column: Annotated[
        list[str] | None,
        Option(
            (
                "The column that holds the text. Repeat the flag to join columns. Default: a "
                "column with a usual name, such as text."
            ),
            metavar="NAME",
        ),
    ] = None
    text_pair_column: _Column = None
    question_column: _Column = None
    context_column: _Column = None

    def file(self, path: Path | None) -> "DataFile":
        from berth.files.reading import DataFile

        path = None if path == Path("-") else path
        file = DataFile(path, self.format, self.encoding, has_header=not self.no_header)
        file.check()
        return file

    @property
    def columns(self) -> dict[str, Any]:
        given = {key: name for key, name in asdict(self).items() if name is not None}
        return {key.removesuffix("_column"): given[key] for key in given if "_column" in key}


@dataclass(frozen=True)
class LabelledFileFlags(FileFlags):
    label_column: _Column = None
    unlabelled: Annotated[
        str | None,
        Option(
            "The values that mean no label, or '' for none. Default: marks such as -1 and NA.",
            metavar="A,B",
        ),
    ] = None

    @property
    def marks(self) -> list[str] | None:
        return None if self.unlabelled is None else split_commas(self.unlabelled)


@dataclass(frozen=True)
class EngineFlags(BackendOptions):
    repo: Repo = DEFAULT_REPO

    @contextmanager
    def finding(self, model: str, options: dict[str, Any]) -> Iterator["Pending"]:
        """A fault in one of `options` is reported by the name of its flag."""
        from berth.library.pending import pending_model

        given = asdict(self)
        repository = Repository(given.pop("repo"))
        try:
            with pending_model(repository, model, Settings(**given), options) as pending:
                yield pending
        except InvalidRequestError as error:
            raise under_flag(error) if error.field in options else error from None


def check_named_columns(file: "DataFile", named: dict[str, Any]) -> None:
    """These can be missed with no model, and so before a source is exported."""
    from berth.cli.progress import quietly
    from berth.files.columns import Columns
    from berth.files.reading import read_rows

    if named and file.can_be_reread:
        with quietly():
            rows = read_rows(file, Columns(*([{f: f}, {}] for f in named), given=named))
            next(row for row in rows if not row.fault)


def split_commas(text: str) -> list[str]:
    """The parts of a list flag. JSON is for parts that hold a comma."""
    if text.startswith('["'):
        try:
            return [str(part) for part in json.loads(text)]
        except ValueError:
            raise BerthError(f"{clip(text)} starts as a JSON list, and is not one.") from None
    return [part.strip() for part in text.split(",")]
