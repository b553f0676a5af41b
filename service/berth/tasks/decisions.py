"""From each label's confidence to a result, for classification and zero-shot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NotRequired

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.tasks import margins, thresholds
from berth.tasks.base import Confidence, Truncated
from berth.tasks.logits import Logits
from berth.tasks.thresholds import Threshold
from berth.tasks.windowing import WINDOWS_MEANING, Aggregate, PairSpan, Reading

DEFAULT_THRESHOLD = 0.5


class LabelScore(TypedDict):
    label: str
    confidence: Confidence


class _Labelled(TypedDict):
    label: str
    label_id: int
    confidence: Confidence
    scores: Annotated[list[LabelScore], Field(description="Best first.")]
    labels: NotRequired[
        Annotated[
            list[str],
            Field(
                description="The labels at or above `threshold`. "
                "Only for multi-label results, or with `aggregate: max`."
            ),
        ]
    ]
    unsure: NotRequired[
        Annotated[
            bool,
            Field(
                description="Whether `confidence` is below `threshold`. "
                "Only for single-label results that have a threshold."
            ),
        ]
    ]
    truncated: Truncated


class ClassifiedWindow(PairSpan, _Labelled):
    pass


class Passage(PairSpan):
    label: str
    confidence: Confidence


class Classified(_Labelled):
    passages: NotRequired[
        Annotated[list[Passage], Field(description="With `flag`: the flagged passages, in order.")]
    ]
    windows: NotRequired[Annotated[list[ClassifiedWindow], WINDOWS_MEANING]]


@dataclass(frozen=True, slots=True)
class Decider:
    labels: Sequence[str]
    multi_label: bool
    threshold: Threshold | None
    top_k: int | None = None
    aggregate: Aggregate | None = None

    @property
    def scores_each_alone(self) -> bool:
        # A softmax over a single output would always say 1.
        return self.multi_label or len(self.labels) == 1

    @property
    def usual_aggregate(self) -> Aggregate:
        """The default aggregate.

        A label that is scored on its own applies to a text if it applies to any window.
        """
        return "max" if self.scores_each_alone else "mean"

    def result(self, scores: Logits, truncated: bool) -> Classified:
        [result] = self.results(scores[None])
        result["truncated"] = truncated
        return result

    def results(self, scores: Logits) -> list[Classified]:
        """A result for each row of the `[inputs, labels]` array."""
        labels, top_k = self.labels, self.top_k
        listing = dict(enumerate(self._thresholds())) if self.multi_label else self._guards()
        least = None if self.multi_label or self.threshold is None else self._thresholds()
        rankings, results = (-scores).argsort(kind="stable").tolist(), []
        for confidences, ranking in zip(scores.tolist(), rankings, strict=True):
            best = ranking[0]
            result: Classified = {
                "label": labels[best],
                "label_id": best,
                "confidence": confidences[best],
                "scores": [
                    {"label": labels[i], "confidence": confidences[i]} for i in ranking[:top_k]
                ],
                "truncated": False,
            }
            if least is not None:
                result["unsure"] = confidences[best] < least[best]
            if listing:
                passing = (i for i in ranking if confidences[i] >= listing.get(i, math.inf))
                result["labels"] = [labels[i] for i in passing]
            results.append(result)
        return results

    def margin(self, by_window: Logits, reading: Reading) -> float:
        merged = reading.merged(by_window)[None]
        return float(self.margins(merged, of_highest=reading.takes_highest)[0])

    def margins(self, confidences: Logits, *, of_highest: bool = False) -> Logits:
        """Each input's margin: between its two best labels, or from a label to its threshold.

        `of_highest` says that the confidences are maxima over several windows, so need not sum
        to 1.
        """
        least = np.array(self._thresholds())
        distances = margins.distances(confidences, least)
        if not self.scores_each_alone:
            watched = np.arange(len(least)) == confidences.argmax(axis=1)[:, None]
            watched[:, list(self._guards())] = True
            distances = np.where(watched & (least > 0), distances, math.inf)
        scale = margins.logit if self.scores_each_alone or of_highest else margins.log
        nearest: Logits = np.minimum(margins.leads(scale(confidences)), distances.min(axis=1))
        return nearest

    def _guards(self) -> dict[int, float]:
        """The thresholds, by label index, that choose a single-label result's `labels`.

        With `aggregate: max`, several labels can pass, each in a different window.
        """
        if self.aggregate != "max" or self.threshold is None or self.scores_each_alone:
            return {}
        least = thresholds.for_each(self.labels, self.threshold, math.inf)
        return {index: value for index, value in enumerate(least) if value <= 1}

    def _thresholds(self) -> list[float]:
        default = DEFAULT_THRESHOLD if self.scores_each_alone else 0.0
        return thresholds.for_each(self.labels, self.threshold, default)


def decision(result: Classified, *, one_output: bool) -> tuple[set[str], bool]:
    """The labels that a result gives its input, by name, and whether it is unsure of them."""
    if "labels" in result:
        return set(result["labels"]), False
    if one_output:  # It always names its label, so the answer is yes or no.
        below = result.get("unsure", result["confidence"] < DEFAULT_THRESHOLD)
        return set() if below else {result["label"]}, False
    return {result["label"]}, result.get("unsure", False)
