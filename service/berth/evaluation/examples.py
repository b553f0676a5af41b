"""Reads labelled examples from a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from berth.errors import BerthError
from berth.evaluation.labels import Labels
from berth.files.columns import Columns, Layout
from berth.files.reading import DataFile, read_rows, unless_all_bad
from berth.files.rows import Cells, Row, check_texts

GoldT = TypeVar("GoldT")

Texts = dict[str, str]
Metrics = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Example:
    place: str
    texts: Texts
    """By the task's own field names."""
    gold: Any
    """The right result, in the form that its scorer takes."""
    fault: str | None = None
    """Why the row is no example. It then has no texts and no gold."""


class Scorer(ABC, Generic[GoldT]):
    """What one task's labelled rows look like, and how results are measured against them."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels

    @property
    @abstractmethod
    def layouts(self) -> Sequence[Sequence[Layout]]:
        """The usual names of the columns, in groups that are found independently."""

    @abstractmethod
    def read(self, values: Cells) -> tuple[Texts, GoldT]:
        """Raises `BerthError` for a row that is no example."""

    @abstractmethod
    def score(self, pairs: Iterable[tuple[GoldT, Any]]) -> Metrics:
        """From each example's gold and the result for it. There must be at least one."""


def read_examples(
    file: DataFile, scorer: Scorer[Any], columns: Mapping[str, str] | None = None
) -> Iterator[Example]:
    """`columns` holds those that the user named, by field: `text`, `label` and so on."""
    rows = read_rows(file, Columns(*scorer.layouts, given=columns))
    return unless_all_bad(file, (_example(row, scorer) for row in rows))


def _example(row: Row, scorer: Scorer[Any]) -> Example:
    if row.fault:
        return Example(row.place, {}, None, row.fault)
    try:
        return Example(row.place, *scorer.read(row.values))
    except BerthError as error:
        return Example(row.place, {}, None, str(error))


def texts_of(values: Cells) -> Texts:
    fields = ("text", "text_pair", "question", "context")
    return check_texts({field: values[field] for field in fields if field in values})


def named(field: str, *names: str) -> list[Layout]:
    return [{field: name} for name in names]
