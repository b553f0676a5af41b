"""What Berth must know to read one layout of an annotation tool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from berth.errors import BerthError
from berth.files.columns import Columns
from berth.files.json_text import to_json
from berth.files.rows import Cells

NOT_ANNOTATED = "the task has no annotation, or was skipped"


@dataclass(frozen=True)
class Tool:
    name: str
    fits: Callable[[Cells, Columns], bool]
    """Whether a row is in this layout."""
    marks: Callable[[Cells], Cells]
    """A row's annotations, by column or question. Raises `UnlabelledError` if none counts."""
    inputs: Callable[[Cells], Cells] = dict
    """The columns that hold a row's texts."""
    has_questions: bool = False
    """Whether the project's owner names the keys of `marks`."""
    unmarked: Any = None
    """The value of a key that other rows' `marks` have, and this row's lacks."""


def agreed(answers: Sequence[Any]) -> Any:
    """The answer that all annotators gave, or None if none answered."""
    if len({to_json(_in_order(answer)) for answer in answers}) > 1:
        raise BerthError("the task's annotations differ. Keep one")
    return next(iter(answers), None)


def _in_order(answer: Any) -> Any:
    """Sort a list of choices, so that their order does not count as disagreement."""
    return sorted(answer, key=to_json) if isinstance(answer, list) else answer
