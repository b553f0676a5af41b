"""`berth train`"""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from berth.cli.default_flags import Defaults, NamedPrompts, parse_defaults, parse_prompts
from berth.cli.flag_groups import LabelledFileFlags, split_commas
from berth.cli.flags import DEFAULT_REPO, Repo, add_flags
from berth.cli.terminal import describe_metrics
from berth.errors import flag_of
from berth.options import Option
from berth.repository.layout import Reference, Repository
from berth.training.options import HELD_OUT_SHARE, RunOptions

_CANDIDATES = {"frozen": "With the encoder frozen", "fine_tuned": "Fine-tuned"}


def train(
    source: Annotated[
        str, typer.Argument(help="The model to fine-tune: a hub id[@REVISION], or a local folder.")
    ],
    file: Annotated[
        Path, typer.Argument(help="The training data: labelled rows, or plain text for fill_mask.")
    ],
    *,
    held_out: Annotated[
        str,
        Option(
            "The validation data: a share of FILE to hold out, or a separate file.",
            metavar="SHARE|FILE",
        ),
    ] = str(HELD_OUT_SHARE),
    repo: Repo = DEFAULT_REPO,
    default: Defaults = None,
    named_prompt: NamedPrompts = None,
    reading: LabelledFileFlags,
    **flags: Any,
) -> None:
    """Fine-tune a model on a file, into a folder that can be exported.

    \b
    Example:
      berth train roberta-base rows.csv --task classification --output tickets
    """
    from berth.files.cells import as_number
    from berth.training.train import train as train_model

    share, output = as_number(held_out), Path(flags["output"])
    given = {name: value for name, value in flags.items() if value is not None}
    if "labels" in given:
        given["labels"] = split_commas(given["labels"])
    report = train_model(
        source,
        reading.file(file),
        held_out=reading.file(Path(held_out)) if share is None else share,
        repo=repo,
        defaults=parse_defaults(default),
        prompts=parse_prompts(named_prompt),
        on_trained=_show_metrics,
        columns=reading.columns,
        unlabelled=reading.marks,
        **given,
    )
    elsewhere = [] if repo == DEFAULT_REPO else ["--repo", str(repo)]
    for purpose, words in _next_steps(report, output, Repository(repo), stage=bool(flags["stage"])):
        typer.echo(f"{purpose}: {shlex.join(['berth', *words, *elsewhere])}")


add_flags(train, RunOptions)


def _show_metrics(report: dict[str, Any]) -> None:
    rows = report["held_out_rows"]
    typer.echo(f"Before training, on {rows} held-out rows:\n{_overall(report['before'])}\n")
    for kind, metrics in report.get("candidates", {}).items():
        saved = ", which is the model saved" if kind == report["kept"] else ""
        typer.echo(f"{_CANDIDATES[kind]}{saved}:\n{_overall(metrics)}\n")
    typer.echo(f"After:\n{describe_metrics(report['after'])}\n")


def _next_steps(
    report: dict[str, Any], output: Path, repository: Repository, *, stage: bool
) -> Iterator[tuple[str, list[str]]]:
    from berth.repository.releases import read_release
    from berth.training.run_folder import HELD_OUT_FILE

    if not (model := report.get("model")):
        yield "To publish it", ["export", str(output)]
        return
    scoring = [model, str(output / HELD_OUT_FILE), *map(flag_of, report["scored_with"])]
    yield "To score it again", ["evaluate", *scoring]
    if stage:
        name = Reference.parse(model).name
        if read_release(repository, name).live is not None:
            yield "To compare it with the live version", ["compare", name, *scoring]
        yield "To make it live", ["promote", model]


def _overall(metrics: dict[str, Any]) -> str:
    return describe_metrics({k: v for k, v in metrics.items() if not isinstance(v, dict)})
