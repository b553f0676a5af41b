"""`berth predict` on many files, each of which gets an output in one folder."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from berth import __version__
from berth.cli.flag_groups import FileFlags
from berth.cli.progress import SOME_ROWS_FAILED, conclude, showing_progress
from berth.cli.scoring import Scoring
from berth.cli.terminal import printable
from berth.errors import BerthError
from berth.files.folders import Input, find_inputs, some_of
from berth.files.reading import DataFile
from berth.library.output_folder import Output, OutputFolder, Record, is_output_folder
from berth.library.resuming import describe_input
from berth.library.runner import Runner

logger = logging.getLogger(__name__)

# Every later file would fail too.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def inputs_of(paths: Sequence[Path], output: Path, reading: FileFlags) -> list[Input]:
    """Refuses the mistakes that need no model."""
    if output.exists() and not output.is_dir():
        raise BerthError(f"--output {output} is not a folder.")
    DataFile(paths[0], reading.format, reading.encoding)  # It checks the two flags.
    any_extension = reading.format is not None
    return find_inputs(paths, output, any_extension=any_extension, is_output=is_output_folder)


class FolderRun:
    """Scores the inputs whose outputs are missing or stale. A bad input does not stop the rest."""

    def __init__(self, scoring: Scoring, inputs: list[Input], output: Path) -> None:
        self._scoring, self._inputs = scoring, inputs
        # The outputs name the version, and a newer Berth may correct an answer.
        self._settings = scoring.settings | {"version": scoring.pending.version}
        self._settings |= {"berth": __version__}
        self._folder = OutputFolder(output, self._settings)
        self._finished: list[Record] = []
        self._failed: list[Path] = []

    def run(self) -> None:
        # All stale outputs go first, so that a run that is stopped leaves no mix of old and new.
        waiting = []
        for source in self._inputs:
            with self._working_on(source), self._folder.claim(source) as output:
                if record := output.settle():
                    self._finished.append(record)
                else:
                    waiting.append(source)
        if skipped := len(self._finished):
            logger.info("Skipping %d of %d files, which are finished.", skipped, len(self._inputs))
        try:
            if waiting:
                self._score_all(waiting)
        finally:
            if stale := self._folder.set_aside():
                logger.warning(
                    "Earlier outputs that are out of date, and not yet replaced, are kept as %s. "
                    "A run with their input, model and options puts them back.",
                    some_of(stale),
                )
        self._conclude(skipped)

    def _score_all(self, waiting: list[Input]) -> None:
        with self._scoring.pending.running() as runner:
            for number, source in enumerate(waiting, 1):
                logger.info("File %d of %d: %s", number, len(waiting), printable(str(source.path)))
                with self._working_on(source), self._folder.claim(source) as output:
                    # Another run may have finished it meanwhile.
                    record = output.settle() or self._score(runner, source.path, output)
                    self._finished.append(record)

    def _score(self, runner: Runner, path: Path, output: Output) -> Record:
        if not path.is_file():
            raise BerthError(f"{path} is not a plain file.")
        scoring = self._scoring
        source = scoring.reading.file(path)
        rows = scoring.checked(scoring.read(source))
        run = describe_input(source) | self._settings
        with (
            output.file(source, run).writing(
                run, resume=True, last=scoring.last_columns
            ) as journal,
            showing_progress(str(source), scoring.read(source)) as progress,
        ):
            scoring.fill(journal, runner, rows, progress)
        return output.finish(run["input"], progress.rows, progress.failed, progress.truncated)

    @contextmanager
    def _working_on(self, source: Input) -> Iterator[None]:
        try:
            yield
        except (BerthError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                raise
            self._failed.append(source.path)
            is_named = str(error).startswith(str(source.path))
            cause = str(error) if is_named else f"{source.path}: {error}"
            logger.error("Error: %s", printable(cause))

    def _conclude(self, skipped: int) -> None:
        folder, records = self._folder, self._finished
        if others := folder.left_over(self._inputs):
            logger.warning(
                "These outputs are not from this run. Their input is gone, or another version or "
                "other options made them: %s.",
                some_of(others),
            )
        if not records:
            raise BerthError(f"no file could be scored: {some_of(self._failed)}.")
        rows, version = sum(record.rows for record in records), self._scoring.pending.version
        summary = f"{folder.path} has {rows} rows in {len(records)} files, scored by {version}."
        typer.echo(printable(f"{summary} This run wrote {len(records) - skipped}."), err=True)
        if self._failed:
            counts = f"{len(self._failed)} of {len(self._inputs)}"
            typer.echo(f"{counts} files failed: {some_of(self._failed)}.", err=True)
        conclude(rows, sum(r.failed for r in records), sum(r.truncated for r in records))
        if self._failed:
            raise typer.Exit(SOME_ROWS_FAILED)
