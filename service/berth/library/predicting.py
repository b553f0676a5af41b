"""Predictions for the rows of a file."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from berth.errors import BerthError, within_field
from berth.files.rows import Cells, FileRow, check_texts
from berth.library.runner import Options, Runner
from berth.tasks import AnyTask, task_for
from berth.tasks.base import item_of
from berth.tasks.columns import columns_of, flatten


def predict_rows(
    runner: Runner, rows: Iterable[FileRow], options: Options, next_may_wait: Callable[[], bool]
) -> Iterator[tuple[FileRow, Cells]]:
    """Yields each row with its result, the task's flat columns first, or with an `error`."""
    task = task_for(runner.model.manifest, options)
    for row, outcome in runner.run(map(_job, rows), options, next_may_wait):
        if isinstance(outcome, BerthError):
            yield row, {"error": f"{row.place}: {within_field(outcome)}"}
        elif row.fault:
            yield row, {"error": f"{row.place}: {row.fault}"}
        else:
            yield row, flatten(task, outcome[0]) | outcome[0]


def sure_columns(task: type[AnyTask]) -> list[str]:
    """The columns that every answered row gets."""
    return [*columns_of(task), *task.result_type.__required_keys__]


def _job(row: FileRow) -> tuple[FileRow, list[Any]]:
    try:
        return row, [] if row.fault else [item_of(check_texts(row.values))]
    except BerthError as error:
        row.fault = str(error)
        return row, []
