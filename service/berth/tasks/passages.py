"""The `flag` option: looks for some labels in each passage of a text, as a guardrail must.

A model that reads a whole text misses a short passage that differs from the rest.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Annotated, cast

import numpy as np
from pydantic import Field

from berth.tasks import margins, thresholds
from berth.tasks.base import Text
from berth.tasks.decisions import Classified, Decider, Passage
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded
from berth.tasks.thresholds import Threshold
from berth.tasks.windowing import (
    WINDOW_MEANING,
    PairSpan,
    Window,
    WindowedRequest,
    WindowSize,
    split,
)
from berth.tokenization.chunks import paragraphs
from berth.tokenization.tensorizer import Tensorizer, TokenSequence

PASSAGE_TOKENS = 64
FLAG_THRESHOLD = 0.9

ByPassage = Callable[[Sequence[Logits]], Logits]
"""From the model's outputs to `[passages, labels]`."""


class FlaggingRequest(WindowedRequest):
    window: WindowSize | None = Field(
        None,
        description=f"{WINDOW_MEANING} If left out: as many as fit. "
        f"With `flag` it sizes the passages instead, and is {PASSAGE_TOKENS} if left out.",
    )
    flag: Annotated[list[Text], Field(fail_fast=True)] | None = Field(
        None,
        description="Labels to look for in each paragraph. If one is found, it is the result's "
        "`label`, and `passages` says where.",
    )
    threshold: Threshold | None = Field(
        None,
        description="The minimum confidence, as a number or by label. A single-label result below "
        "it is `unsure`. For multi-label results it chooses `labels`, and is 0.5 if left out. "
        f"For `flag` it chooses `passages`, and is {FLAG_THRESHOLD} if left out.",
    )

    @property
    def window_size(self) -> int | None:
        return None if self.flag else self.window

    @property
    def passage_size(self) -> int:
        return self.window or PASSAGE_TOKENS

    def check_labels(
        self, labels: Sequence[str], elsewhere: Collection[str] = (), owner: str = "the model"
    ) -> None:
        named = {"threshold": thresholds.named_in(self.threshold), "flag": self.flag}
        for field, names in named.items():
            if names:
                thresholds.refuse_unknown(field, names, labels, also=elsewhere, owner=owner)


def split_passages(
    tensorizer: Tensorizer, text: str, room: int, size: int, prompt: str, budget: RequestBudget
) -> list[Window]:
    """Each paragraph, tokenized on its own. One of over `size` tokens is split at sentence ends."""

    def passages() -> Iterator[Window]:
        for start, end in paragraphs(text):
            paragraph = text[start:end]
            tokens = budget.read(tensorizer, prompt + paragraph)
            for own in split(paragraph, tokens, room, size, prompt):
                if own.start < own.end:
                    yield Window(own.tokens, start + own.start, start + own.end)

    return budget.listed(passages())


@dataclass(frozen=True, slots=True)
class Search:
    """Looks for the labels of `flag` in an input's passages."""

    decider: Decider
    flag: Sequence[str]
    confidences: ByPassage
    scores: ByPassage
    """The scores that a result shows: confidences, unless a client asked for another scale."""

    def added_to(
        self,
        whole: Encoded[Classified],
        passages: Iterable[tuple[PairSpan, list[TokenSequence]]],
        budget: RequestBudget,
    ) -> Encoded[Classified]:
        """Extend `whole`, the encoded text, with its passages' sequences and their decoding."""
        spans: list[PairSpan] = []

        def rows() -> Iterator[TokenSequence]:
            for span, own in passages:
                spans.append(span)
                yield from own

        count, made = len(whole.rows), rows()
        first = list(islice(made, count + 1))
        # A short text is its own only passage, and need not run twice.
        is_same = len(first) == count and all(map(_same_ids, first, whole.rows))
        added = [] if is_same else budget.take_windows(chain(first, made))
        own = slice(0 if is_same else count, None)

        def decode(outputs: Sequence[Logits]) -> Classified:
            return self._result(whole.decode(outputs[:count]), spans, outputs[own], budget)

        def margin(outputs: Sequence[Logits]) -> float:
            return min(whole.margin(outputs[:count]), self._margin(outputs[own]))

        return Encoded(whole.rows + added, decode, margin)

    def _result(
        self,
        whole: Classified,
        spans: Sequence[PairSpan],
        outputs: Sequence[Logits],
        budget: RequestBudget,
    ) -> Classified:
        whole["passages"] = []
        if not (spans and (found := self._found(outputs)).any()):
            return whole
        labels, scores = self.decider.labels, self.scores(outputs)
        budget.reserve_candidates(int(np.count_nonzero(found)))
        passages = [
            cast(Passage, {**spans[i], "label": labels[j], "confidence": float(scores[i, j])})
            for i, j in np.argwhere(found)
        ]
        strongest, label = divmod(int(found.argmax()), len(labels))
        result = whole | self.decider.result(scores[strongest], truncated=False)
        # Under a low threshold, a label is found even where another is more likely.
        result["label"], result["label_id"] = labels[label], label
        result["confidence"], result["passages"] = float(scores[strongest, label]), passages
        if "unsure" in result:
            result["unsure"] = False
        if "labels" in result:
            named = [labels[label], *(p["label"] for p in passages), *result["labels"]]
            result["labels"] = list(dict.fromkeys([*named, *whole["labels"]]))
        return result

    def _found(self, outputs: Sequence[Logits]) -> Logits:
        """`[passages, labels]`: the confidence where a flagged label was found, and else 0."""
        confidences = np.maximum(self.confidences(outputs), np.finfo(np.float64).tiny)
        return np.where(confidences >= self._thresholds(), confidences, 0)

    def _margin(self, outputs: Sequence[Logits]) -> float:
        """How near a passage is to its threshold, or one found label to another."""
        if not outputs:
            return math.inf
        least, strongest = self._thresholds(), self._found(outputs).max(axis=0)
        nearest = margins.distance(self.confidences(outputs)[:, least <= 1], least[least <= 1])
        return min(nearest, margins.odds_lead(strongest[strongest > 0]))

    def _thresholds(self) -> Logits:
        """Each label's threshold. It is infinite for a label that is not in `flag`."""
        labels = self.decider.labels
        least = thresholds.for_each(labels, self.decider.threshold, FLAG_THRESHOLD)
        return np.where([label in self.flag for label in labels], least, math.inf)


def _same_ids(ours: TokenSequence, theirs: TokenSequence) -> bool:
    return np.array_equal(ours.ids, theirs.ids)
