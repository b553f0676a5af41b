"""Entity F1: an entity is right when its label and both of its ends are."""

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

from berth.errors import BerthError
from berth.evaluation.confidence import Sweep
from berth.evaluation.counts import Counts
from berth.evaluation.examples import Metrics, Scorer, Texts, texts_of
from berth.evaluation.labels import Labels
from berth.evaluation.spans import LabelledSpan, as_rows, read_spans
from berth.evaluation.survey import is_mark
from berth.evaluation.tags import TagReader
from berth.files.cells import as_number, unpacked
from berth.files.columns import SINGLES, Layout
from berth.files.json_text import shown
from berth.files.rows import Cells, UnlabelledError
from berth.library.runner import Options
from berth.tasks.tags import OUTSIDE

_SPAN_COLUMNS = ("entities", "ents", "spans", "privacy_mask", "label", "labels", "tags")
_LAYOUTS: list[Layout] = [
    *({**text, "label": label} for text in SINGLES for label in _SPAN_COLUMNS),
    *(
        {"text": text, "label": label}
        for text in ("tokens", "words")
        for label in ("ner_tags", "tags", "label", "labels")
    ),
]


class Marked(NamedTuple):
    entities: list[LabelledSpan]
    """Offsets are in code points. A list of words is joined with spaces to make the text."""
    words: list[tuple[int, int]]
    """Where each word starts and ends. Empty if the file gave character spans."""


class Entities(Scorer[Marked]):
    layouts = (_LAYOUTS,)
    main_metric = "f1"
    _least_confidence = 0.0

    def __init__(self, labels: Labels) -> None:
        super().__init__(labels)
        self._tags = TagReader(labels)

    @property
    def predicted_labels(self) -> Labels:
        return self._tags.kinds

    def knows(self, name: str) -> bool:
        return self._tags.kinds.knows(name)

    def labels_in(self, gold: Marked) -> list[str]:
        return [span.label for span in gold.entities]

    def use_options(self, options: Options) -> None:
        if options.get("aggregation") == "none":
            raise BerthError(
                "--aggregation none gives tags, but entities are scored. Leave it out."
            )
        threshold = options.get("threshold", 0)
        by_label = threshold.values() if isinstance(threshold, dict) else [threshold]
        self._least_confidence = max(by_label, default=0)

    def read(self, values: Cells) -> tuple[Texts, Marked]:
        marks = as_rows(unpacked(values["label"]))
        if isinstance(marks, str) and is_mark(marks.strip()) and not self.labels.knows(marks):
            raise UnlabelledError(f"the entities are {shown(marks)}")
        is_list = isinstance(marks, list)
        # A lone number is how a class is written.
        if isinstance(marks, str) and as_number(marks) is None:
            marks = re.findall(r"[^\s\[\],]+", marks)
        if not isinstance(marks, list):
            raise BerthError(f"{shown(marks)} is neither a list of tags nor one of entities")
        are_spans = all(isinstance(mark, list | tuple | dict) for mark in marks)
        if not (are_spans and isinstance(values["text"], str)):
            return self._tagged(unpacked(values["text"]), marks, is_list)
        texts = texts_of(values)
        spans = (span for mark in marks for span in read_spans(mark, texts["text"]))
        entities = {span._replace(label=self._tags.kind(span.label)) for span in spans}
        return texts, Marked(sorted(span for span in entities if span.label != OUTSIDE), [])

    def clear(self) -> None:
        self.confusion.clear()
        self._counts, self._sweep = Counts(), Sweep()
        self._rows = self._single_words = 0

    def add(self, gold: Marked, result: Any) -> bool:
        right, found = set(gold.entities), dict[LabelledSpan, float]()
        for entity in result["entities"]:
            if entity["label"] != OUTSIDE:
                span = _widened(
                    LabelledSpan(entity["start"], entity["end"], entity["label"]), gold.words
                )
                found[span] = max(entity["confidence"], found.get(span, 0))
        groups = (right, found, right.intersection(found))
        self._counts.add(*([span.label for span in spans] for spans in groups))
        for span, confidence in found.items():
            self._sweep.add(confidence, span in right)
        kinds = {span[:2]: span.label for span in found}
        self.confusion.update((span.label, kinds[span[:2]]) for span in right if span[:2] in kinds)
        self._rows += 1
        self._single_words += len(gold.words) == 1
        return right == found.keys()

    def metrics(self) -> Metrics:
        counts = self._counts
        if self._rows == self._single_words > 1:
            raise BerthError(
                "every row is one word, so the model saw no sentence. Give a sentence in each row, "
                "or --format conll for a word on each line and a blank line between sentences."
            )
        rates = counts.micro()
        overall = {name: rates[name] for name in ("f1", "precision", "recall")}
        sweep = self._sweep.precision_and_recall(counts.support, self._least_confidence)
        return {**overall, "per_label": counts.per_label(), "by_threshold": sweep}

    def _tagged(self, cell: object, marks: list[Any], is_list: bool) -> tuple[Texts, Marked]:
        words = cell.split() if isinstance(cell, str) else cell
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise BerthError(f"{shown(cell)} is not a list of words")
        if len(words) != len(marks):
            raise BerthError(f"there are {len(words)} words and {len(marks)} tags")
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        places = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
        entities = self._tags.spans(marks, places, are_tags=is_list and isinstance(cell, list))
        return texts_of({"text": " ".join(words)}), Marked(entities, places)


def _widened(span: LabelledSpan, words: list[tuple[int, int]]) -> LabelledSpan:
    """Widen a span to whole words, since tags cannot mark a part, such as the `U` of `U.S.`."""
    first = bisect_right(words, span.start, key=lambda word: word[1])
    last = bisect_left(words, span.end, key=lambda word: word[0]) - 1
    return LabelledSpan(words[first][0], words[last][1], span.label) if first <= last else span
