"""Annotation tools' exports, in which other columns say what the label is, or whether it counts.

To add a tool, write its `Tool` in a module here, and list it in `_TOOLS`.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from berth.errors import BerthError, clip
from berth.files.columns import Columns
from berth.files.rows import Cells, FileRow, UnlabelledError
from berth.files.tools import argilla, capture, data_sets, ground_truth, label_studio, prodigy
from berth.files.tools.tool import Tool

_TOOLS = (
    capture.UNLABELLED,
    label_studio.TASKS,
    label_studio.FLAT,
    argilla.NESTED,
    argilla.FLAT,
    argilla.FEEDBACK,
    argilla.RECORDS,
    ground_truth.MANIFEST,
    prodigy.TASKS,
    data_sets.GO_EMOTIONS,
    data_sets.SQUAD_2,
)
_ROWS_AHEAD = 1000


def with_tool_fields(rows: Iterator[FileRow], columns: Columns) -> Iterator[FileRow]:
    """Give each tool's row its `fields`, or a fault. Other rows pass as they are."""
    needs_label = columns.need("label")
    tools = [tool for tool in _TOOLS if needs_label or tool.inputs is not dict]
    for row in rows:
        if (tool := _tool_of(row, columns, tools)) and needs_label:
            yield from _annotated(chain([row], rows), columns)
            return
        if tool:
            row.fields = tool.inputs(row.cells)
        yield row


def is_a_tools_header(names: list[str], columns: Columns) -> bool:
    """Whether a table is a tool's export, whose label need not be one of its columns."""
    return any(tool.fits(dict.fromkeys(names, ""), columns) for tool in _TOOLS)


def _tool_of(row: FileRow, columns: Columns, tools: Sequence[Tool] = _TOOLS) -> Tool | None:
    if row.fault:
        return None
    return next((tool for tool in tools if tool.fits(row.cells, columns)), None)


def _annotated(rows: Iterator[FileRow], columns: Columns) -> Iterator[FileRow]:
    """Rows with their annotations as fields.

    A row names only the questions that were answered in it, so the rows ahead tell of the others.
    """
    questions: dict[str, None] = {}
    while part := [(row, _tool_of(row, columns)) for row in islice(rows, _ROWS_AHEAD)]:
        found = [_marks(row, tool) if tool else {} for row, tool in part]
        questions |= {name: None for marks in found for name in marks}
        for (row, tool), marks in zip(part, found, strict=True):
            if tool:
                marks = dict.fromkeys(questions, tool.unmarked) | marks
                # A column that was imported with the texts does not override the annotations.
                row.fields = tool.inputs(row.cells) | marks | _label(tool, marks, columns)
            yield row


def _marks(row: FileRow, tool: Tool) -> Cells:
    try:
        return tool.marks(row.cells)
    except BerthError as error:
        row.fault, row.is_unlabelled = str(error), isinstance(error, UnlabelledError)
    except (AttributeError, LookupError, TypeError, ValueError):
        row.fault = f"it looks like a row of {tool.name}, but its annotations have another shape"
    return {}


def _label(tool: Tool, marks: Cells, columns: Columns) -> Cells:
    """The answer to a project's only question is the label, whatever the question is called."""
    if not tool.has_questions:
        return {}
    if len(marks) < 2:
        return {"label": next(iter(marks.values()), tool.unmarked)}
    if "label" not in columns.given:
        names = clip(", ".join(map(repr, marks)), 200)
        raise BerthError(f"its annotations have {names}. Choose one with --label-column.")
    return {}
