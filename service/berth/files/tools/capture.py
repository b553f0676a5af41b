"""The rows of `berth serve --capture`. A row's `label` is the model's until a person changes it."""

import logging
from collections.abc import Iterator

from berth.errors import clip
from berth.files.cells import is_null
from berth.files.columns import Columns
from berth.files.rows import Cells, FileRow, UnlabelledError
from berth.files.tools.tool import Tool

logger = logging.getLogger(__name__)

_OWN_COLUMNS = {"model_label", "reasons", "captured_at"}


def is_model_labelled(row: FileRow, columns: Columns) -> bool:
    """Whether the label that was read from a row is still the one that the model gave it."""
    cells, label = row.cells, row.values.get("label")
    if not _is_captured(cells) or _is_empty(label) or label != cells["model_label"]:
        return False
    # Where the model was unsure, `label` was left empty, so a person has filled it in.
    column = columns.column_of("label", cells)
    return column == "model_label" or (column == "label" and not _was_unsure(cells))


def with_capture_notes(rows: Iterator[FileRow], columns: Columns) -> Iterator[FileRow]:
    """Yield the rows, then log whether they had a model's labels or captured options."""
    labelled = own = 0
    models: dict[str, None] = {}
    options: dict[str, None] = {}
    for row in rows:
        yield row
        labelled += not _is_empty(row.values.get("label"))
        if _is_captured(row.cells):
            if isinstance(used := row.cells.get("options"), dict):
                options |= dict.fromkeys(used)
            if is_model_labelled(row, columns):
                own += 1
                models[f"{row.cells.get('model')}@{row.cells.get('version')}"] = None
    if own:
        logger.warning(
            "%d of the %d labels are the answers of %s, as captured. A score on them measures "
            "agreement with those answers, and a model that learns them learns their mistakes. "
            "To correct a row, change its label.",
            *(own, labelled, _listed(models)),
        )
    if options:
        logger.info(
            "The captured rows were answered with the options %s. This run uses its own flags, "
            "and the version's stored defaults.",
            _listed(options),
        )


def _listed(names: dict[str, None]) -> str:
    return clip(", ".join(name for name in map(str, names) if name.isprintable()), 200)


def _is_captured(cells: Cells) -> bool:
    return cells.keys() >= _OWN_COLUMNS


def _is_empty(cell: object) -> bool:
    """Whether a cell is null or blank, since CSV writes null as an empty cell."""
    return is_null(cell) or (isinstance(cell, str) and not cell.strip())


def _was_unsure(cells: Cells) -> bool:
    return "unsure" in str(cells["reasons"])


def _lacks_label(cells: Cells, columns: Columns) -> bool:
    is_read = columns.given.get("label", "label") == "label"
    return _is_captured(cells) and is_read and "label" in cells and _is_empty(cells["label"])


def _unlabelled(cells: Cells) -> Cells:
    if _was_unsure(cells):
        raise UnlabelledError("the model was unsure, and nobody has filled in the label")
    if _is_empty(cells["model_label"]):
        raise UnlabelledError("the model's result, such as a vector, is not a label")
    raise UnlabelledError("the label was removed")


UNLABELLED = Tool("Berth's capture", fits=_lacks_label, marks=_unlabelled)
