"""Labelled examples, and the base class of the scorers that read and score them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

from berth.errors import BerthError, within_field
from berth.evaluation.labels import Labels
from berth.files.cells import Verdict, as_text, is_null
from berth.files.columns import Columns, Layout, Named
from berth.files.reading import DataFile, read_rows, unless_all_bad
from berth.files.rows import Cells, FileRow, UnlabelledError, check_texts
from berth.library.runner import Options, Runner
from berth.tasks.base import item_of

GoldT = TypeVar("GoldT")

Texts = dict[str, str]
Metrics = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Example:
    place: str
    texts: Texts
    """The example's texts, by the task's field names."""
    gold: Any
    """The right result, in the form that its scorer takes."""
    fault: str | None = None
    """Why the row is unusable. It then has no texts and no gold."""
    is_unlabelled: bool = False
    """Whether its only fault is that it has no label."""


class Scorer(ABC, Generic[GoldT]):
    """What one task's labelled rows look like, and how results are measured against them."""

    layouts: Sequence[Sequence[Layout]]
    """The usual names of the columns, in groups that are found independently."""
    main_metric: ClassVar[str]
    """The metric that `berth compare` judges by. Higher is better, and 1 is best."""
    has_scores: ClassVar[bool] = False
    """Whether gold is a number, and not a label."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.own_labels = labels
        """The scored model's own labels. In a comparison, `labels` holds both models'."""
        self.confusion: Counter[tuple[str, str]] = Counter()
        """How often each label in the file was answered with each of the model's."""
        self.clear()

    @classmethod
    def for_model(cls, labels: Labels, multi_label: bool) -> "Scorer[Any]":
        return cls(labels)

    @property
    def predicted_labels(self) -> Labels:
        """The labels that the model's results can hold."""
        return self.labels

    def knows(self, name: str) -> bool:
        """Whether the model has one of the names that `labels_in` gives."""
        return self.labels.knows(name) or self.predicted_labels.knows(name)

    def labels_in(self, gold: GoldT) -> Iterable[str]:
        return ()

    def values_in(self, cell: object) -> list[str]:
        """The classes or the score in a label's cell, as written. Each may mark "no label"."""
        return []

    def use_options(self, options: Options) -> None:
        """Note the request's options, and refuse those whose results cannot be scored."""

    def is_labelled(self, values: Cells) -> bool:
        """Whether a row has its label, where `layouts` makes that column optional."""
        return True

    def check_labelled(self, values: Cells) -> None:
        """Raise `UnlabelledError` for a label that is null, or is one of the file's marks."""
        if is_null(cell := values.get("label", "")):
            raise UnlabelledError("the label is empty")
        if missing := self.labels.missing:
            for mark in missing.intersection(self.values_in(cell) or [as_text(cell)]):
                raise UnlabelledError(f"the label is {mark!r}, which means none (see --unlabelled)")

    def inputs(self, texts: Texts) -> list[Any]:
        return [item_of(texts)]

    def results(
        self, runner: Runner, examples: Iterable[Example], options: Options
    ) -> Iterator[tuple[Example, Any]]:
        """Yield each example with the model's result. A refused example gets a fault instead."""
        jobs = ((e, [] if e.fault else self.inputs(e.texts)) for e in examples)
        for example, outcome in runner.run(jobs, options):
            if isinstance(outcome, BerthError):
                yield replace(example, fault=within_field(outcome)), None
            else:
                yield example, outcome[0] if len(outcome) == 1 else outcome

    @abstractmethod
    def read(self, values: Cells) -> tuple[Texts, GoldT]:
        """Parse a row into its texts and its gold. Raises `BerthError` if it is unusable."""

    def read_verdict(self, values: Cells, verdict: Verdict) -> tuple[Texts, GoldT]:
        """As `read`, for a row whose label an annotator accepted or rejected."""
        if not verdict.holds:
            raise UnlabelledError("the annotator rejected the label")
        return self.read(values | {"label": verdict.label})

    def task_results(self, result: Any) -> list[Any]:
        """Convert an item of `results` to the task's own results, for measuring agreement."""
        return [result]

    @abstractmethod
    def clear(self) -> None:
        """Start counting afresh."""

    @abstractmethod
    def add(self, gold: GoldT, result: Any) -> bool | None:
        """Count one example, and return whether it is wholly right. None for a numeric score."""

    @abstractmethod
    def metrics(self) -> Metrics:
        """The metrics of the examples added so far. There must be at least one."""

    def score(self, pairs: Iterable[tuple[GoldT, Any]]) -> Metrics:
        """Compute the metrics afresh, from pairs of gold and result."""
        self.clear()
        for gold, result in pairs:
            self.add(gold, result)
        return self.metrics()


def read_examples(
    file: DataFile, scorer: Scorer[Any], columns: Named | None = None
) -> Iterator[Example]:
    """Read a file's examples. `columns` holds the columns that the user named, by field."""
    rows = read_rows(file, Columns(*scorer.layouts, given=columns))
    return unless_all_bad(file, (example_of(row, scorer) for row in rows))


def example_of(row: FileRow, scorer: Scorer[Any]) -> Example:
    if row.fault:
        return Example(row.place, {}, None, row.fault, row.is_unlabelled)
    try:
        scorer.check_labelled(row.values)
        if isinstance(verdict := row.values.get("label"), Verdict):
            return Example(row.place, *scorer.read_verdict(row.values, verdict))
        return Example(row.place, *scorer.read(row.values))
    except BerthError as error:
        return Example(row.place, {}, None, str(error), isinstance(error, UnlabelledError))


def texts_of(values: Cells) -> Texts:
    fields = ("text", "text_pair", "question", "context")
    return check_texts({field: values[field] for field in fields if field in values})


def named(field: str, *names: str) -> list[Layout]:
    return [{field: name} for name in names]
