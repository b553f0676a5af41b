"""`berth compare`"""

import json
import logging
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from berth.cli.comparison_text import CHANGES_SHOWN, describe_comparison
from berth.cli.evaluate import LabelNames, explain_numbers, was_cut
from berth.cli.flag_groups import EngineFlags, LabelledFileFlags, check_named_columns, split_commas
from berth.cli.task_flags import TaskFlags
from berth.cli.terminal import printable
from berth.disks import writing_to_tmpdir
from berth.errors import BerthError, InvalidRequestError, under_flag
from berth.options import Option

if TYPE_CHECKING:
    from berth.cli.progress import Progress
    from berth.evaluation.comparison import Side
    from berth.evaluation.examples import Example

logger = logging.getLogger(__name__)

GATE_FAILED = 4


def compare(
    a: Annotated[
        str,
        typer.Argument(metavar="A", help="The baseline: NAME[@VERSION], a hub id or a folder."),
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="The candidate, named in the same way.")],
    file: Annotated[
        Path,
        typer.Argument(help="The data file, with or without labels. Use - for standard input."),
    ],
    *,
    max_drop: Annotated[
        float | None,
        Option(
            "Fail if B's main metric is more than X below A's, or if any row fails. "
            "0.01 is one percentage point.",
            metavar="X",
        ),
    ] = None,
    as_json: Annotated[
        bool, Option("Print JSON, with every row that changed.", flag="--json")
    ] = False,
    label_names: LabelNames = None,
    reading: LabelledFileFlags,
    asking: TaskFlags,
    engine: EngineFlags,
) -> None:
    """Run two models on one file: their metrics, agreement, changed rows and speed.

    \b
    Example:
      berth compare tickets@1 tickets@2 test.csv --max-drop 0.01
    """
    from berth.cli.progress import quietly
    from berth.evaluation.comparison import Side
    from berth.evaluation.gate import check_max_drop, judge
    from berth.evaluation.labelled_file import LabelledFile
    from berth.evaluation.order import check_order
    from berth.evaluation.pairing import TextsOnly, labelled_file, options_of_each, shared_scorers
    from berth.files.rows import UnlabelledError
    from berth.files.spooling import rereadable
    from berth.repository.vector_spaces import why_other_space

    if max_drop is not None:
        check_max_drop(max_drop)
    options, columns, marks = asking.options, reading.columns, reading.marks
    numbered = split_commas(label_names) if label_names else ()
    with ExitStack() as stack:
        source = stack.enter_context(rereadable(reading.file(file)))
        check_named_columns(source, columns)
        # Per-label thresholds can be split between the models only once both are found.
        common = {name: value for name, value in options.items() if not isinstance(value, dict)}
        pair = [stack.enter_context(engine.finding(model, common)) for model in (a, b)]
        manifests = [pending.manifest for pending in pair]
        scorers = shared_scorers(manifests, options, numbered)
        if reason := why_other_space(pair[0].folder, pair[1].manifest):
            logger.warning("B's vectors do not belong in an index that A built: %s.", reason)
        own_options = options_of_each(manifests, options)
        for pending, own in zip(pair, own_options, strict=True):
            try:
                pending.check(own)
            except InvalidRequestError as error:
                raise under_flag(error) from None

        with quietly():
            try:  # An unsuitable file is refused here, before the models load.
                examples, no_labels = labelled_file(source, scorers[0], columns, marks), None
            except UnlabelledError as error:
                if reading.label_column or label_names:
                    raise
                if max_drop is not None:
                    raise BerthError(f"--max-drop needs labels. {error}") from error
                scorers = [TextsOnly(pair[0].task, scorers[0].predicted_labels)] * 2
                examples, no_labels = LabelledFile(source, scorers[0], columns), str(error)
        if no_labels:
            logger.info("No metrics. %s", printable(no_labels))
        examples.report()

        sides = []
        for pending, scorer, own in zip(pair, scorers, own_options, strict=True):
            runner = stack.enter_context(pending.running())
            name = pending.found.source or str(runner.model.reference)
            sides.append(Side(name, runner, scorer, own))
        changes = stack.enter_context(TemporaryFile("w+"))
        # Use a separate writer, so that a full disk fails here and not when `changes` is closed.
        with writing_to_tmpdir(), open(changes.fileno(), "w", closefd=False) as writer:
            report, progress = _run(sides, str(source), examples, writer)
        check_order(str(source), scorers[0])
        report |= examples.counts
        if max_drop is not None:
            report["gate"] = judge(report, scorers[0].main_metric, max_drop)
        explain_numbers(scorers[0].labels)
        _print(report, changes, as_json)

    try:
        progress.conclude()
    finally:
        if (gate := report.get("gate")) and not gate["passed"]:
            typer.echo(f"Failed: {gate['reason']}.", err=True)
            raise typer.Exit(GATE_FAILED)


def _run(
    sides: list["Side"], source: str, examples: Iterable["Example"], changes: IO[str]
) -> tuple[dict[str, Any], "Progress"]:
    from berth.cli.progress import showing_progress
    from berth.evaluation.comparison import Comparison

    if sides[0].name == sides[1].name:
        logger.warning("A and B are both %s.", sides[0].name)
    comparison = Comparison(*sides)
    with showing_progress(source, examples) as progress:
        for example, results, change in comparison.run(examples):
            fault = example.fault and f"{example.place}: {example.fault}"
            progress.note(fault, any(map(was_cut, results)))
            if change:
                print(json.dumps(change._asdict()), file=changes)
    if progress.failed == progress.rows:
        raise BerthError(f"no row of {source} could be compared.")
    return comparison.report(), progress


def _print(report: dict[str, Any], changes: IO[str], as_json: bool) -> None:
    """Prints the report. `changes` is JSON Lines, and may be as long as the input."""
    changes.seek(0)
    if not as_json:
        typer.echo(describe_comparison(report, map(json.loads, islice(changes, CHANGES_SHOWN))))
        return
    sys.stdout.write(json.dumps(report).removesuffix("}") + ', "changes": [')
    for number, line in enumerate(changes):
        sys.stdout.write(", " * bool(number) + line.rstrip())
    typer.echo("]}")
