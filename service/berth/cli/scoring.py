"""What `berth predict` does with each input: reads its rows, and adds the model's columns."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from berth.cli.flag_groups import FileFlags
from berth.cli.progress import Progress
from berth.errors import BerthError
from berth.files.columns import Columns, text_layouts
from berth.files.journal import Journal
from berth.files.reading import DataFile, read_rows
from berth.files.rows import Cells, FileRow
from berth.library.pending import Pending
from berth.library.predicting import predict_rows, sure_columns
from berth.library.resuming import describe_model
from berth.library.runner import Runner

_VERSION = "model_version"


@dataclass(frozen=True)
class Scoring:
    pending: Pending
    options: dict[str, Any]
    reading: FileFlags
    prefix: str

    @property
    def settings(self) -> dict[str, Any]:
        """Everything but the input that determines the added columns: the options and model."""
        options = self.options | asdict(self.reading) | {"prefix": self.prefix}
        return {"options": options} | describe_model(self.pending.manifest)

    @property
    def last_columns(self) -> list[str]:
        """The columns that end every table, whether or not any row fills them."""
        return [f"{self.prefix}error", self.prefix + _VERSION]

    def read(self, source: DataFile) -> Iterator[FileRow]:
        layouts = text_layouts(self.pending.task.fields)
        return read_rows(source, Columns(layouts, given=self.reading.columns))

    def checked(self, rows: Iterator[FileRow]) -> Iterator[FileRow]:
        """Returns the same rows, but checks the first now, to fail before the model loads."""
        first = next(rows)
        self._prefixed(dict.fromkeys(sure_columns(self.pending.task)), first)
        return chain([first], rows)

    def answers(
        self,
        runner: Runner,
        rows: Iterator[FileRow],
        progress: Progress,
        next_may_wait: Callable[[], bool] = lambda: False,
    ) -> Iterator[tuple[FileRow, Cells, Cells]]:
        """Each row, its result, and the columns that are added to it."""
        version = {_VERSION: self.pending.version}
        for row, result in predict_rows(runner, rows, self.options, next_may_wait):
            yield row, result, self._prefixed(result | version, row)
            progress.note(result.get("error"), result.get("truncated", False))

    def fill(
        self,
        journal: Journal,
        runner: Runner,
        rows: Iterator[FileRow],
        progress: Progress,
        next_may_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        """Answer the rows that `journal` does not hold yet."""
        prefix = self.prefix
        for added in journal.replay(rows):
            progress.note(added.get(f"{prefix}error"), added.get(f"{prefix}truncated", False))
        progress.restart_clock()
        for row, _, added in self.answers(runner, rows, progress, next_may_wait):
            journal.append(row.cells, added)

    def _prefixed(self, result: Cells, row: FileRow) -> Cells:
        added = {self.prefix + name: value for name, value in result.items()}
        if taken := sorted(row.cells.keys() & {*added, *self.last_columns}):
            raise BerthError(f"the input already has a column {taken[0]}. Choose another --prefix.")
        return added
