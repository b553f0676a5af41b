"""`berth evaluate`"""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berth.cli.flag_groups import (
    EngineFlags,
    LabelledFileFlags,
    ModelName,
    check_named_columns,
    split_commas,
)
from berth.cli.task_flags import TaskFlags
from berth.cli.terminal import describe_metrics, printable
from berth.errors import BerthError, clip
from berth.options import Option

if TYPE_CHECKING:
    from berth.evaluation.labels import Labels

logger = logging.getLogger(__name__)

LabelNames = Annotated[
    str | None,
    Option(
        "The names of the file's numeric labels 0, 1 and so on, or pairs such as pos=positive. "
        "Default: the file's own names, or else the model's order.",
        metavar="A,B",
    ),
]


def evaluate(
    model: ModelName,
    file: Annotated[Path, typer.Argument(help="The labelled data file. Use - for standard input.")],
    *,
    as_json: Annotated[bool, Option("Print the metrics as JSON.", flag="--json")] = False,
    label_names: LabelNames = None,
    reading: LabelledFileFlags,
    asking: TaskFlags,
    engine: EngineFlags,
) -> None:
    """Score a model on labelled data, with its task's usual metrics.

    \b
    Example:
      berth evaluate tickets test.csv --label-column team
    """
    from berth.cli.progress import quietly, showing_progress
    from berth.evaluation import scorers
    from berth.evaluation.labelled_file import LabelledFile
    from berth.evaluation.labels import Labels
    from berth.evaluation.order import check_order
    from berth.files.spooling import rereadable

    options, columns, marks = asking.options, reading.columns, reading.marks
    with ExitStack() as stack:
        source = stack.enter_context(rereadable(reading.file(file)))
        check_named_columns(source, columns)
        pending = stack.enter_context(engine.finding(model, options))
        numbered = split_commas(label_names) if label_names else ()
        labels = Labels(scorers.label_names(pending.manifest, options), numbered)
        scorer = scorers.scorer_of_run(pending.manifest, labels, options)
        with quietly():
            examples = LabelledFile(source, scorer, columns, marks)  # Refuses an unsuitable file.
        examples.report()

        def scored() -> Iterator[tuple[Any, Any]]:
            for example, result in scorer.results(runner, examples, options):
                fault = example.fault and f"{example.place}: {example.fault}"
                progress.note(fault, was_cut(result))
                if not example.fault:
                    yield example.gold, result
            if progress.failed == progress.rows:
                raise BerthError(f"no row of {source} could be scored.")

        with pending.running() as runner, showing_progress(str(source), examples) as progress:
            metrics = scorer.score(scored())

    check_order(str(source), scorer)
    explain_numbers(scorer.labels)
    counts = {"rows": progress.rows - progress.failed, "failed": progress.failed}
    counts |= examples.counts
    report = {"model": pending.found.source or str(runner.model.reference), **counts, **metrics}
    typer.echo(json.dumps(report) if as_json else describe_metrics(report))
    progress.conclude()


def explain_numbers(labels: "Labels") -> None:
    if labels.read_numbers:
        meanings = ", ".join(f"{n} = {name}" for n, name in enumerate(labels.numbered))
        logger.info(
            "Read numbers as %s. --label-names changes that.", printable(clip(meanings, 300))
        )


def was_cut(result: Any) -> bool:
    parts = result if isinstance(result, list) else [result]
    return any(isinstance(part, dict) and part["truncated"] for part in parts)
