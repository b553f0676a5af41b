"""The flags of the commands that run a model on a file."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from berth.cli import flags
from berth.engine.settings import Settings
from berth.errors import InvalidRequestError
from berth.repository.layout import Repository

if TYPE_CHECKING:
    from berth.files.reading import DataFile
    from berth.library.pending import Pending

ModelName = Annotated[
    str,
    typer.Argument(metavar="NAME[@VERSION]", help="Or a hub id or folder, which is not deployed."),
]
Column = Annotated[str | None, Option(metavar="NAME", help="Default: found by its usual names.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each parameter that is a dataclass, in that parameter's place."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def grouping(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{member: given.pop(member) for member in members[name]})
        command(**given)

    flat = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in members.get(name, {name: own[name]}).values()
    ]
    grouping.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouping.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return grouping


@dataclass(frozen=True)
class FileFlags:
    format: Annotated[
        str | None,
        Option(
            help="csv, tsv, jsonl, json, parquet, conll, fasttext or lines. "
            "Default: by extension or first lines."
        ),
    ] = None
    encoding: Annotated[str, Option(help="Of the input, such as cp1252 or utf-16.")] = "utf-8"
    no_header: Annotated[
        bool, Option("--no-header", help="The first line is a row. The columns are 1, 2, 3.")
    ] = False
    text_column: Column = None
    text_pair_column: Column = None
    question_column: Column = None
    context_column: Column = None

    def file(self, path: Path | None) -> "DataFile":
        from berth.files.reading import DataFile

        path = None if path == Path("-") else path
        file = DataFile(path, self.format, self.encoding, has_header=not self.no_header)
        file.check()
        return file

    @property
    def columns(self) -> dict[str, str]:
        given = {key: name for key, name in asdict(self).items() if name is not None}
        return {key.removesuffix("_column"): given[key] for key in given if "_column" in key}


@dataclass(frozen=True)
class EngineFlags:
    repo: flags.Repo = flags.DEFAULT_REPO
    backend: flags.Backend = Settings.backend
    device: flags.Device = None
    triton_url: flags.TritonUrl = None
    triton_tls: flags.TritonTls = False
    triton_ca_file: flags.TritonCaFile = None
    cache_dir: flags.CacheDir = None
    threads: flags.Threads = None
    max_batch_size: flags.MaxBatchSize = Settings.max_batch_size
    max_batch_tokens: flags.MaxBatchTokens = None

    @contextmanager
    def finding(self, model: str, options: dict[str, Any]) -> Iterator["Pending"]:
        """A fault in one of `options` is reported by the name of its flag."""
        from berth.library.pending import pending_model

        given = {name: value for name, value in asdict(self).items() if value is not None}
        repository = Repository(given.pop("repo"))
        try:
            with pending_model(repository, model, Settings(**given), options) as pending:
                yield pending
        except InvalidRequestError as error:
            raise error.as_flag() if error.field in options else error from None


def check_named_columns(file: "DataFile", named: dict[str, str]) -> None:
    """These can be missed with no model, and so before a source is exported."""
    from berth.cli.progress import quietly
    from berth.files.columns import Columns
    from berth.files.reading import read_rows

    if named and file.can_be_reread:
        with quietly():
            next(read_rows(file, Columns(*([{f: f}, {}] for f in named), given=named)))


def split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]
