"""`berth predict`"""

import logging
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from berth.cli.flag_groups import (
    EngineFlags,
    FileFlags,
    ModelName,
    check_named_columns,
)
from berth.cli.task_flags import PredictFlags
from berth.cli.terminal import describe_result
from berth.errors import BerthError, flag_of
from berth.options import Option

if TYPE_CHECKING:
    from berth.files.journal import Journal
    from berth.files.rows import Cells, FileRow
    from berth.files.writing import OutputFile

logger = logging.getLogger(__name__)


def predict(
    model: ModelName,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE_OR_FOLDER]...", help="The files to score. Default: standard input."
        ),
    ] = None,
    *,
    text: Annotated[
        list[str] | None, Option("A text to run the model on, in place of a file. Repeatable.")
    ] = None,
    text_pair: Annotated[
        list[str] | None, Option("The second text of a pair, for each --text.")
    ] = None,
    question: Annotated[
        list[str] | None, Option("A question to answer, in place of a file. Repeatable.")
    ] = None,
    context: Annotated[list[str] | None, Option("The context of --question.")] = None,
    output: Annotated[
        str | None,  # A Path would drop the slash that says "folder".
        Option(
            "A .csv, .tsv, .jsonl, .json or .parquet file to write. Or a folder, in which each "
            "input gets an output of the same name.",
            metavar="FILE",
        ),
    ] = None,
    resume: Annotated[
        bool, Option("Carry on with an interrupted --output file. A folder always does.")
    ] = False,
    prefix: Annotated[str, Option("The prefix of the added columns' names.")] = "pred_",
    reading: FileFlags,
    asking: PredictFlags,
    engine: EngineFlags,
) -> None:
    """Run a model on a text, on files or on standard input, with no server.

    \b
    Examples:
      berth predict tickets inbox.csv --output labelled.csv
      berth predict tickets exports/ --output labelled/
    """
    from berth.cli.predict_folder import FolderRun, inputs_of
    from berth.cli.progress import showing_progress
    from berth.cli.scoring import Scoring
    from berth.files.writing import OutputFile
    from berth.library.resuming import describe_input

    given = {"text": text, "text_pair": text_pair, "question": question, "context": context}
    typed = {field: texts for field, texts in given.items() if texts}
    if typed and files:
        raise BerthError(f"give FILE or {flag_of(next(iter(typed)))}, not both.")
    if not (typed or files) and os.isatty(0):
        raise BerthError("give a FILE, or --text, or pipe the texts in.")
    if resume and not output:
        raise BerthError("--resume needs --output.")
    if files and (folder := _output_folder(files, output)):
        inputs = inputs_of(files, folder, reading)
        with engine.finding(model, asking.options) as pending:
            FolderRun(Scoring(pending, asking.options, reading, prefix), inputs, folder).run()
        return

    source = reading.file(files[0] if files else None)
    destination = None if output is None else OutputFile(Path(output), None if typed else source)
    for_a_person = not output and sys.stdout.isatty()
    is_piped = not typed and not source.path
    check_named_columns(source, reading.columns)

    def next_may_wait() -> bool:
        return is_piped and not select.select([0], [], [], 0)[0]

    with ExitStack() as stack:
        pending = stack.enter_context(engine.finding(model, asking.options))
        scoring = Scoring(pending, asking.options, reading, prefix)
        fields = pending.task.fields
        rows = scoring.checked(_typed_rows(typed, fields) if typed else scoring.read(source))
        if destination:
            run = describe_input(source) | scoring.settings
            destination.check_journal(run, resume=resume)

        runner, journal = stack.enter_context(pending.running()), None
        if destination:
            journal = stack.enter_context(_writing(destination, run, resume, scoring.last_columns))
        to_count = scoring.read(source) if source.can_be_reread else None
        name = "the command" if typed else str(source)
        progress = stack.enter_context(showing_progress(name, to_count, bar=not for_a_person))
        if journal:
            scoring.fill(journal, runner, rows, progress, next_may_wait)
        else:
            for row, result, added in scoring.answers(runner, rows, progress, next_may_wait):
                if not (for_a_person and "error" in result):
                    _print(row, result, added, for_a_person)
    if output:
        typer.echo(f"Wrote {progress.rows} rows to {output}", err=True)
    progress.conclude()


def _output_folder(files: list[Path], output: str | None) -> Path | None:
    """The folder to write to, or None for a run on one file or on standard input."""
    from berth.files.captured import Snapshot
    from berth.files.reading import EXTENSIONS

    # A folder of captured files is read as one file, unless --output is a folder too.
    are_many = len(files) > 1 or (files[0].is_dir() and not Snapshot.of(files[0]))
    if Path("-") in files:
        if are_many:
            raise BerthError("standard input cannot be scored along with files.")
        return None
    if not output:
        if are_many:
            raise BerthError("several files, or a folder, need --output FOLDER.")
        return None
    path = Path(output)
    if output.endswith(os.sep) or path.is_dir():
        return path
    if are_many and path.suffix.lower() in EXTENSIONS:
        raise BerthError(f"each input gets an output of its own, so give a folder, not {output}.")
    # A pattern such as *.csv may match only one file.
    return path if are_many or not path.suffix else None


@contextmanager
def _writing(
    file: "OutputFile", run: dict[str, Any], resume: bool, last: list[str]
) -> Iterator["Journal"]:
    """`file.writing`, which tells the user how to go on if the run stops."""
    from berth.files.rows import InputChangedError

    journal, path = None, file.journal_path
    try:
        with file.writing(run, resume=resume, last=last) as journal:
            yield journal
    except BaseException as error:
        if journal and path.exists() and isinstance(error, InputChangedError):
            logger.error("Nothing was published. Delete %s to start again.", path)
        elif journal and journal.rows:
            logger.error("%d rows are in %s. --resume carries on.", journal.rows, path)
        raise


def _typed_rows(typed: dict[str, list[str]], fields: dict[str, bool]) -> Iterator["FileRow"]:
    """A flag that is given once goes with each of another's texts."""
    from berth.files.rows import FileRow

    required = [field for field, is_required in fields.items() if is_required]
    if not {*required} <= typed.keys() <= fields.keys():
        wanted = " and ".join(
            flag_of(f) if f in required else f"optionally {flag_of(f)}" for f in fields
        )
        raise BerthError(f"this model takes {wanted}.")
    count = max(map(len, typed.values()))
    if any(len(texts) not in (1, count) for texts in typed.values()):
        raise BerthError(f"give {' and '.join(map(flag_of, typed))} equally often, or one once.")
    for index in range(count):
        cells = {field: texts[index % len(texts)] for field, texts in typed.items()}
        yield FileRow(f"text {index + 1}", cells, values=cells)


def _print(row: "FileRow", result: "Cells", added: dict[str, Any], for_a_person: bool) -> None:
    from berth.files.json_text import encoded, to_json

    if for_a_person:
        text = describe_result(list(row.values.values()), result)
    else:
        text = f"{to_json(row.cells | added)}\n"
    try:
        sys.stdout.buffer.write(encoded(text))
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes again as it exits, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(128 + signal.SIGPIPE) from None
        raise
