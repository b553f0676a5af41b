"""Argilla's exports. Only submitted responses count: never suggestions, drafts or discards."""

from collections.abc import Iterable
from typing import Any

from berth.files.cells import unpacked
from berth.files.rows import Cells, UnlabelledError
from berth.files.tools.tool import NOT_ANNOTATED, Tool, agreed


def _nested_marks(record: Cells) -> Cells:
    """Read a completed record's responses, which have no status of their own."""
    if record.get("status", "completed") != "completed":
        raise UnlabelledError(NOT_ANNOTATED)
    return {
        question: agreed([response["value"] for response in responses])
        for question, responses in record["responses"].items()
    }


def _flat_marks(cells: Cells) -> Cells:
    def column(name: str) -> Any:
        return unpacked(cells[name]) or []

    responses = {
        name: zip(column(f"{name}.responses"), column(f"{name}.responses.status"), strict=True)
        for name in _questions(cells, ".responses.status")
    }
    return {name: _submitted(pairs) for name, pairs in responses.items()}


def _feedback_marks(cells: Cells) -> Cells:
    def pairs(responses: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(responses, dict):  # Hugging Face's datasets may keep a list for each key.
            return zip(responses["value"], responses["status"], strict=True)
        return ((response["value"], response["status"]) for response in responses or [])

    questions = _questions(cells, "-suggestion-metadata")
    return {name: _submitted(pairs(unpacked(cells[name]))) for name in questions}


def _record_marks(cells: Cells) -> Cells:
    if cells["status"] != "Validated":
        raise UnlabelledError(NOT_ANNOTATED)
    return {"annotation": cells["annotation"]}


def _questions(cells: Cells, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in cells if name.endswith(suffix)]


def _submitted(responses: Iterable[tuple[Any, Any]]) -> Any:
    return agreed([value for value, status in responses if status == "submitted"])


NESTED = Tool(
    "Argilla",
    fits=lambda cells, _: isinstance(cells.get("fields"), dict) and "responses" in cells,
    marks=_nested_marks,
    inputs=lambda record: record["fields"],
    has_questions=True,
)
"""Argilla 2's `to_json`."""

FLAT = Tool(
    "Argilla",
    fits=lambda cells, _: "_server_id" in cells and bool(_questions(cells, ".responses.status")),
    marks=_flat_marks,
    has_questions=True,
)
"""Argilla 2's `to_datasets` and `to_hub`."""

FEEDBACK = Tool(
    "Argilla",
    fits=lambda cells, _: (
        "external_id" in cells and bool(_questions(cells, "-suggestion-metadata"))
    ),
    marks=_feedback_marks,
    has_questions=True,
)
"""Argilla 1's feedback data sets."""

RECORDS = Tool(
    "Argilla",
    fits=lambda cells, _: {"annotation", "annotation_agent", "status"} <= cells.keys(),
    marks=_record_marks,
    has_questions=True,
)
"""Argilla 1's text and token classification records."""
