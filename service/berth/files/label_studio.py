"""Label Studio's exports: tasks in JSON, and the flat rows of JSON-MIN, CSV and TSV.

An annotation names only the controls, such as `label` or `sentiment`, in which something was
marked. So the file's other rows must tell that there is such a column, and that here it is empty.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from berth.errors import BerthError, clip
from berth.files.columns import Columns
from berth.files.json_text import to_json
from berth.files.rows import Cells, FileRow, UnlabelledError

_ROWS_AHEAD = 1000
_NOT_ANNOTATED = "the task has no annotation, or was skipped"


def with_task_fields(rows: Iterator[FileRow], columns: Columns) -> Iterator[FileRow]:
    """Rows of any other kind pass as they are."""
    labelled = columns.need("label")
    controls: dict[str, list[Any]] = {}
    for row in rows:
        if not (_is_task(row.cells, columns) or (labelled and _is_flat(row.cells))):
            yield row
        elif not labelled:
            row.fields = row.cells["data"]
            yield row
        else:
            marked = ((each, _marks(each, columns)) for each in chain([row], rows))
            while part := list(islice(marked, _ROWS_AHEAD)):
                controls |= {name: [] for _, marks in part for name in marks}
                yield from (_filled(each, controls | marks, columns) for each, marks in part)


def _is_task(cells: Cells, columns: Columns) -> bool:
    is_nested = isinstance(cells.get("data"), dict) and isinstance(_annotations(cells), list)
    return is_nested and not columns.fit(list(cells))


def _is_flat(cells: Cells) -> bool:
    return {"annotation_id", "annotator", "lead_time"} <= cells.keys()


def _annotations(task: Cells) -> Any:
    return task.get("annotations", task.get("completions"))


def _marks(row: FileRow, columns: Columns) -> Cells:
    """What was marked, by control. A row with no single answer gets a fault."""
    if row.fault:
        return {}
    if not _is_task(row.cells, columns):
        if _is_flat(row.cells) and row.cells["annotation_id"] in (None, ""):
            row.fault, row.is_unlabelled = _NOT_ANNOTATED, True
        return row.cells
    try:
        return _agreed(_annotations(row.cells))
    except BerthError as error:
        row.fault, row.is_unlabelled = str(error), isinstance(error, UnlabelledError)
    except (AttributeError, KeyError, TypeError):
        row.fault = 'not in Label Studio\'s shape, where an annotation has a list as its "result"'
    return {}


def _agreed(annotations: list[Any]) -> Cells:
    done = [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]
    if not done:
        raise UnlabelledError(_NOT_ANNOTATED)
    first, *others = map(_by_control, [each for each in done if each.get("ground_truth")] or done)
    if any(other != first for other in others):
        raise BerthError("the task's annotations differ. Keep one, or mark it as ground truth")
    return first


def _by_control(annotation: Cells) -> Cells:
    """In an order that does not depend on the order of the clicks."""
    marks = defaultdict(list)
    for result in annotation["result"]:
        if "from_name" in result:  # A relation has none.
            value = sorted(result["value"].items())
            marks[result["from_name"]].append(
                {key: sorted(part) if key == "choices" else part for key, part in value}
            )
    return {name: sorted(values, key=to_json) for name, values in marks.items()}


def _filled(row: FileRow, marks: Cells, columns: Columns) -> FileRow:
    if not _is_task(row.cells, columns):
        row.fields = marks
        return row
    if len(marks) > 1 and "label" not in columns.given:
        names = clip(", ".join(map(repr, marks)), 200)
        raise BerthError(f"its annotations have {names}. Choose one with --label-column.")
    # A column that was imported with the texts does not override the annotations.
    only: Cells = {"label": next(iter(marks.values()), [])} if len(marks) < 2 else {}
    row.fields = row.cells["data"] | marks | only
    return row
