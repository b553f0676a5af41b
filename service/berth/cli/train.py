"""`berth train`"""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from berth.cli.flag_groups import Column, FileFlags, split_commas
from berth.cli.flags import DEFAULT_REPO, Repo, with_flag_groups
from berth.cli.terminal import describe_metrics
from berth.errors import flag_of
from berth.training import defaults

_tuning = partial(Option, rich_help_panel="Hyperparameters")


@with_flag_groups
def train(
    source: Annotated[
        str, typer.Argument(help="A hub id, optionally with @REVISION, or a local folder.")
    ],
    file: Annotated[Path, typer.Argument(help="Labelled rows, or plain text for fill_mask.")],
    *,
    task: Annotated[
        str, Option(help="classification, regression, question_answering or fill_mask.")
    ],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder for the checkpoint.")],
    held_out: Annotated[
        str, Option(metavar="SHARE|FILE", help="The rows to score on, and not to learn.")
    ] = str(defaults.HELD_OUT_SHARE),
    labels: Annotated[
        str | None,
        Option(metavar="A,B", help="Class names, for the file's 0, 1 and so on. Default: its own."),
    ] = None,
    multi_label: Annotated[
        bool, Option("--multi-label", help="A row has any number of labels.")
    ] = False,
    max_length: Annotated[
        int | None, _tuning(help="Tokens in a row. Default: 512, or the model's limit if lower.")
    ] = None,
    epochs: Annotated[float, _tuning(help="Passes over the rows.")] = defaults.EPOCHS,
    batch_size: Annotated[int | None, _tuning(help="Default: 16, or fewer for long rows.")] = None,
    learning_rate: Annotated[float, _tuning(help="At its peak.")] = defaults.LEARNING_RATE,
    seed: Annotated[int, _tuning(help="For the split, the head, the order and the masks.")] = 0,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --output.")] = False,
    name: Annotated[str | None, Option(help="Export the result under this name.")] = None,
    repo: Repo = DEFAULT_REPO,
    label_column: Column = None,
    reading: FileFlags,
) -> None:
    """Fine-tune a model on a file, into a folder that can be exported.

    \b
    Example:
      berth train roberta-base rows.csv --task classification --output tickets
    """
    from berth.evaluation.cells import as_number
    from berth.training.run_folder import HELD_OUT_FILE
    from berth.training.train import train as train_model

    share = as_number(held_out)
    report = train_model(
        source,
        reading.file(file),
        task=task,
        output=output,
        held_out=reading.file(Path(held_out)) if share is None else share,
        labels=None if labels is None else split_commas(labels),
        multi_label=multi_label,
        max_length=max_length,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        resume=resume,
        name=name,
        repo=repo,
        columns=reading.columns | ({} if label_column is None else {"label": label_column}),
    )
    rows = report["held_out_rows"]
    typer.echo(f"Before training, on {rows} held-out rows:\n{_overall(report['before'])}\n")
    typer.echo(f"After:\n{describe_metrics(report['after'])}\n")
    elsewhere = [] if repo == DEFAULT_REPO else ["--repo", str(repo)]
    if name is None:
        typer.echo(f"To publish it: {shlex.join(['berth', 'export', str(output), *elsewhere])}")
    else:
        scoring = [
            report["model"],
            str(output / HELD_OUT_FILE),
            *map(flag_of, report["scored_with"]),
        ]
        typer.echo(f"To score it again: {shlex.join(['berth', 'evaluate', *scoring, *elsewhere])}")


def _overall(metrics: dict[str, Any]) -> str:
    return describe_metrics({k: v for k, v in metrics.items() if not isinstance(v, dict)})
