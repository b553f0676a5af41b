"""Whether two models can be compared, and one reading of a file that serves both."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from berth.errors import BerthError, clip
from berth.evaluation.examples import Metrics, Scorer, Texts, texts_of
from berth.evaluation.labelled_file import LabelledFile
from berth.evaluation.labels import Labels, SharedLabels
from berth.evaluation.retrieval import COMPACT
from berth.evaluation.scorers import label_names, scorer_of_run
from berth.files.columns import Columns, Named, text_layouts
from berth.files.reading import DataFile, read_rows
from berth.files.rows import Cells, UnlabelledError
from berth.library.runner import Options
from berth.repository.manifest import Manifest
from berth.tasks import AnyTask, task_for
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.tags import OUTSIDE, read_tags

logger = logging.getLogger(__name__)


class TextsOnly(Scorer[None]):
    """Reads texts alone, and has no metrics."""

    def __init__(self, task: type[AnyTask], labels: Labels) -> None:
        super().__init__(labels)
        self.layouts = (text_layouts(task.fields),)

    def read(self, values: Cells) -> tuple[Texts, None]:
        return texts_of(values), None

    def clear(self) -> None:
        pass

    def add(self, gold: None, result: Any) -> None:
        pass

    def metrics(self) -> Metrics:
        return {}


def shared_scorers(
    manifests: Sequence[Manifest], options: Options, numbered: Sequence[str] = ()
) -> list[Scorer[Any]]:
    """A scorer for A and one for B. Each knows the labels of both."""
    a, b = manifests
    if a.task != b.task:
        raise BerthError(f"A is a {a.task} model, and B a {b.task} model.")
    names = label_names(a, options), label_names(b, options)
    own = [
        scorer_of_run(m, Labels(each), options) for m, each in zip(manifests, names, strict=True)
    ]
    if type(own[0]) is not type(own[1]):
        kinds = [_kind_of_answer(manifest) for manifest in manifests]
        raise BerthError(f"A {kinds[0]}, and B {kinds[1]}, so their metrics differ.")
    _check_overlap(own[0].predicted_labels, own[1].predicted_labels)
    labels = SharedLabels(*names, numbered)
    return [scorer_of_run(manifest, labels, options) for manifest in manifests]


def options_of_each(manifests: Sequence[Manifest], options: Options) -> list[Options]:
    """The options for A and those for B.

    A threshold may name a label that only one model has. One that neither has is left in.
    """
    if task_for(manifests[0], options) is MultiVectorEmbedding:
        options = {**options, **COMPACT}
    if not isinstance(threshold := options.get("threshold"), dict):
        return [options, options]
    names = (label_names(manifest, options) for manifest in manifests)
    own = [Labels([*each, *(tag.kind for tag in read_tags(each).values())]) for each in names]
    return [
        {
            **options,
            "threshold": {
                ours.spelling(label): least
                for label, least in threshold.items()
                if ours.knows(label) or not theirs.knows(label)
            },
        }
        for ours, theirs in (own, own[::-1])
    ]


def labelled_file(
    file: DataFile, scorer: Scorer[Any], given: Named, unlabelled: Sequence[str] | None
) -> LabelledFile:
    """The examples of a file. Raises `UnlabelledError` if it has no column or no row of labels."""
    try:
        rows = read_rows(file, Columns(*scorer.layouts, given=given))
        first = next(row for row in rows if not row.fault)
    except BerthError as error:
        raise UnlabelledError(str(error)) from error
    if not scorer.is_labelled(first.values):
        raise UnlabelledError(f"{file} has no column for the label.")
    return LabelledFile(file, scorer, given, unlabelled)


def respelled(value: Any, labels: Labels) -> Any:
    """A result, with its labels in the letter case of `labels`."""
    match value:
        case dict():
            return dict(_respelled_fields(value.items(), labels))
        case [dict(), *_]:
            return [respelled(part, labels) for part in value]
    return value


def _respelled_fields(
    fields: Iterable[tuple[str, Any]], labels: Labels
) -> Iterator[tuple[str, Any]]:
    for name, value in fields:
        if name == "label":
            yield name, labels.spelling(value)
        elif name == "labels":
            yield name, list(map(labels.spelling, value))
        else:
            yield name, respelled(value, labels)


def _kind_of_answer(manifest: Manifest) -> str:
    if manifest.multi_label:
        return "is multi-label"
    return "has one output" if len(manifest.labels) == 1 else "picks one label"


def _check_overlap(a: Labels, b: Labels) -> None:
    """Refuse models with no label in common, since one would score 0 whatever its quality."""
    only_a = [name for name in a.names if not b.knows(name)]
    only_b = [name for name in b.names if not a.knows(name)]
    if only_a and only_b and not set(a.names) - {*only_a, OUTSIDE}:
        raise BerthError(
            f"the models have no label in common. A has {_listed(only_a)}, and B has "
            f"{_listed(only_b)}. Give them the same names with: berth export --labels"
        )
    for side, names in (("A", only_a), ("B", only_b)):
        if names:
            logger.info("Only %s has %s.", side, _listed(names))


def _listed(names: list[str]) -> str:
    return clip(", ".join(map(repr, names)), 200)
