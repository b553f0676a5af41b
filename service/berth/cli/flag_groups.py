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


@dataclass(frozen=True)
class FileFlags:
    group = "Input file"

    format: Annotated[
        str | None,
        Option(
            "The file's format: csv, tsv, jsonl, json, parquet, conll, fasttext or lines. "
            "Default: detected from its extension or first lines."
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
    text_pair_column: Annotated[
        str | None,
        Option(
            "The column that holds the second text of a pair. Default: a column with a usual name, "
            "such as text_pair.",
            metavar="NAME",
        ),
    ] = None
    question_column: Annotated[
        str | None, Option("The column that holds the question. Default: question.", metavar="NAME")
    ] = None
    context_column: Annotated[
        str | None,
        Option("The column that holds the question's context. Default: context.", metavar="NAME"),
    ] = None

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
    label_column: Annotated[
        str | None,
        Option(
            "The column that holds the labels. Default: a column with a usual name, such as label.",
            metavar="NAME",
        ),
    ] = None
    unlabelled: Annotated[
        str | None,
        Option(
            "The label values that mark a row as unlabelled, or '' for none. "
            "Default: values such as -1 and NA.",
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
        """Finds the model without loading it. An invalid option is reported by its flag's name."""
        from berth.library.pending import pending_model

        given = asdict(self)
        repository = Repository(given.pop("repo"))
        try:
            with pending_model(repository, model, Settings(**given), options) as pending:
                yield pending
        except InvalidRequestError as error:
            raise under_flag(error) if error.field in options else error from None


def check_named_columns(file: "DataFile", named: dict[str, Any]) -> None:
    """Checks that the columns named by flags exist. It needs no model, so it precedes export."""
    from berth.cli.progress import quietly
    from berth.files.columns import Columns
    from berth.files.reading import read_rows

    if named and file.can_be_reread:
        with quietly():
            rows = read_rows(file, Columns(*([{f: f}, {}] for f in named), given=named))
            next(row for row in rows if not row.fault)


def split_commas(text: str) -> list[str]:
    """Splits a flag's value at commas. Use a JSON list for items that contain a comma."""
    if text.startswith('["'):
        try:
            return [str(part) for part in json.loads(text)]
        except ValueError:
            raise BerthError(
                f"{clip(text)} starts like a JSON list, but is not valid JSON."
            ) from None
    return [part.strip() for part in text.split(",")]
