"""Entity F1: an entity is right when its label and both of its ends are."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from berth.errors import BerthError
from berth.evaluation.cells import as_whole, shown, unpacked
from berth.evaluation.counts import Counts
from berth.evaluation.examples import Metrics, Scorer, Texts, texts_of
from berth.files.columns import Layout
from berth.files.rows import Cells

OUTSIDE = "O"

_TAG = re.compile(r"(?:([BIESLU])-)?(.*)", re.DOTALL)
_LAYOUTS: list[Layout] = [
    *(
        {"text": text, "label": label}
        for text in ("text", "sentence")
        for label in ("entities", "spans", "label", "labels", "tags")
    ),
    *(
        {"text": text, "label": label}
        for text in ("tokens", "words")
        for label in ("ner_tags", "tags", "label", "labels")
    ),
]


class Span(NamedTuple):
    start: int
    end: int
    label: str


class Marked(NamedTuple):
    entities: list[Span]
    """In code points of the text. Words are joined into one with spaces."""
    words: list[tuple[int, int]]
    """Where each word starts and ends. Empty if the file gave character spans."""


class Entities(Scorer[Marked]):
    @property
    def layouts(self) -> Sequence[Sequence[Layout]]:
        return [_LAYOUTS]

    def read(self, values: Cells) -> tuple[Texts, Marked]:
        marks = unpacked(values["label"])
        if isinstance(marks, str):
            marks = re.findall(r"[^\s\[\],]+", marks)
        if not isinstance(marks, list):
            raise BerthError(f"{shown(marks)} is neither a list of tags nor one of entities")
        are_spans = all(isinstance(mark, list | tuple | dict) for mark in marks)
        if are_spans and isinstance(values["text"], str):
            texts = texts_of(values)
            return texts, Marked(sorted({_span(mark, texts["text"]) for mark in marks}), [])
        return self._tagged(unpacked(values["text"]), marks)

    def score(self, pairs: Iterable[tuple[Marked, Any]]) -> Metrics:
        counts = Counts()
        for (entities, words), result in pairs:
            gold = set(entities)
            spans = (Span(e["start"], e["end"], e["label"]) for e in result["entities"])
            found = {_widened(span, words) for span in spans}
            counts.add(*([span.label for span in spans] for spans in (gold, found, gold & found)))
        rates = counts.micro()
        overall = {name: rates[name] for name in ("f1", "precision", "recall")}
        return {**overall, "per_label": counts.per_label()}

    def _tagged(self, cell: object, marks: list[Any]) -> tuple[Texts, Marked]:
        words = cell.split() if isinstance(cell, str) else cell
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise BerthError(f"{shown(cell)} is not a list of words")
        if len(words) != len(marks):
            raise BerthError(f"there are {len(words)} words and {len(marks)} tags")
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        places = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
        tags = list(map(self._tag, marks))
        return texts_of({"text": " ".join(words)}), Marked(_chunks(tags, places), places)

    def _tag(self, mark: object) -> str:
        """A tag that the model lacks still marks an entity, which the model will miss."""
        if isinstance(mark, str) and mark.strip() and as_whole(mark) is None:
            return self.labels.name_of(mark) if self.labels.knows(mark) else mark.strip()
        if as_whole(mark) is not None and not self.labels.numbered:
            raise BerthError("the tags are numbers. Say what they stand for with --label-names")
        return self.labels.name_of(mark)


def _span(mark: Any, text: str) -> Span:
    if isinstance(mark, dict):
        mark = [mark.get("start"), mark.get("end"), mark.get("label", mark.get("type"))]
    start, end, label = (*map(as_whole, mark[:2]), mark[2]) if len(mark) == 3 else (None,) * 3
    if start is None or end is None or not isinstance(label, str):
        raise BerthError("an entity needs a start, an end and a label")
    if not (0 <= start < end <= len(text) and (covered := text[start:end]).strip()):
        raise BerthError(f"the entity from {start} to {end} covers no word of the text")
    # A mouse often takes a space with the word.
    start += len(covered) - len(covered.lstrip())
    return Span(start, start + len(covered.strip()), label)


def _chunks(tags: list[str], places: list[tuple[int, int]]) -> list[Span]:
    """From BIO, BIOES or BILOU tags. Plain tags run on while they stay the same."""
    spans: list[Span] = []
    open_label = None
    for tag, (start, end) in zip(tags, places, strict=True):
        [(prefix, label)] = _TAG.findall(tag)[:1]
        if tag == OUTSIDE:
            open_label = None
            continue
        if label == open_label and prefix not in ("B", "S", "U"):
            start = spans.pop().start
        spans.append(Span(start, end, label))
        open_label = None if prefix in ("E", "L", "S", "U") else label
    return spans


def _widened(span: Span, words: list[tuple[int, int]]) -> Span:
    """Tags say nothing about a part of a word, such as the `U` of `U.S.`."""
    first = bisect_right(words, span.start, key=lambda word: word[1])
    last = bisect_left(words, span.end, key=lambda word: word[0]) - 1
    return Span(words[first][0], words[last][1], span.label) if first <= last else span
