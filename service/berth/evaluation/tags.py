"""Entities that a file gives as a tag for each word."""

import re
from collections.abc import Sequence
from functools import lru_cache

from berth.errors import BerthError, clip
from berth.evaluation.labels import Labels
from berth.evaluation.spans import LabelledSpan
from berth.files.cells import as_text, as_whole, is_null
from berth.files.json_text import shown
from berth.files.rows import UnlabelledError
from berth.tasks.tags import OUTSIDE, UNNAMED, Tag, read_tags

_PLAIN_TAG = re.compile(r"[^\W\d_][\w./-]*")
_BIO_TAG = re.compile(r"[BI]-[A-Z][A-Z_]+")
# `read_tags` needs a whole tag set to tell its scheme, so a lone tag is tried beside each of these.
_NEIGHBOURS = [(f"B-{UNNAMED}", f"I-{UNNAMED}"), (f"{UNNAMED}-B", f"{UNNAMED}-I"), ("B", "I")]
# spaCy's, Hugging Face's, and the index that torch's losses ignore.
_NO_TAG = {"-", "-1", "-100"}


class TagReader:
    """Reads a file's tags in the model's terms. The two need not use the same scheme."""

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._own: dict[str, Tag] = {}
        for names in labels.of_each_model:
            earlier = Labels([tag.kind for tag in self._own.values()])
            for name, tag in read_tags(names or labels.numbered).items():
                self._own.setdefault(name, tag._replace(kind=earlier.spelling(tag.kind)))
        self.kinds = Labels(sorted({tag.kind for tag in self._own.values()} | {OUTSIDE}))
        self._tag = lru_cache(maxsize=1024)(self._read)

    def spans(
        self, marks: Sequence[object], places: Sequence[tuple[int, int]], *, are_tags: bool
    ) -> list[LabelledSpan]:
        """Join tagged words into entities, including entities of a type that the model lacks.

        Unless `are_tags`, at least one mark must be recognizable as a tag: they could be class
        labels.
        """
        if any(is_null(mark) or as_text(mark) in _NO_TAG for mark in marks):
            raise UnlabelledError("a word has no tag")
        names = list(map(self._name, marks))
        tags = list(map(self._tag, names))
        foreign = {n: t for n, t in zip(names, tags, strict=True) if not self.kinds.knows(t.kind)}
        are_tags = are_tags or any(n not in foreign or _BIO_TAG.fullmatch(n) for n in names)
        for name, tag in foreign.items():
            if not are_tags or (tag.kind == name and not _PLAIN_TAG.fullmatch(name)):
                listed = clip(", ".join(self._own), 200)
                raise BerthError(f"{shown(name)} is not a tag. The model's tags: {listed}")
        return _joined(tags, places)

    def kind(self, name: str) -> str:
        """A file's kind of entity, under the model's name for it."""
        return self.kinds.spelling(self._labels.renamed(name))

    def _name(self, mark: object) -> str:
        if isinstance(mark, str) and mark.strip() and as_whole(mark) is None:
            return self._labels.name_of(mark) if self._labels.knows(mark) else mark.strip()
        if as_whole(mark) is not None and not self._labels.numbered:
            raise BerthError("the tags are numbers. Say what they stand for with --label-names")
        return self._labels.name_of(mark)

    def _read(self, name: str) -> Tag:
        if name in self._own:
            return self._own[name]._replace(kind=self.kind(self._own[name].kind))
        readings = [read_tags([name, *others])[name] for others in _NEIGHBOURS]
        known = (tag for tag in readings if self.kinds.knows(self.kind(tag.kind)))
        tag = next(known, readings[0] if name[0].isupper() else Tag(name))
        return tag._replace(kind=self.kind(tag.kind))


def _joined(tags: Sequence[Tag], places: Sequence[tuple[int, int]]) -> list[LabelledSpan]:
    spans: list[LabelledSpan] = []
    before = Tag(OUTSIDE)
    for tag, (start, end) in zip(tags, places, strict=True):
        if tag.kind != OUTSIDE:
            if tag.kind == before.kind and not (tag.opens or before.closes):
                start = spans.pop().start
            spans.append(LabelledSpan(start, end, tag.kind))
        before = tag
    return spans
