"""Precision, recall and F1, for any task whose result is a set of labelled things."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from berth.evaluation.examples import Metrics


class Counts:
    def __init__(self, order: Sequence[str] = ()) -> None:
        self._order = order
        self._gold: Counter[str] = Counter()
        self._found: Counter[str] = Counter()
        self._right: Counter[str] = Counter()

    def add(self, gold: Iterable[str], found: Iterable[str], right: Iterable[str]) -> None:
        self._gold.update(gold)
        self._found.update(found)
        self._right.update(right)

    @property
    def labels(self) -> list[str]:
        """The labels that occur in the data or in a result. F1 is undefined for any other."""
        seen = self._gold.keys() | self._found.keys()
        return [label for label in dict.fromkeys([*self._order, *sorted(seen)]) if label in seen]

    def per_label(self) -> dict[str, Metrics]:
        return {
            label: rates(self._right[label], self._found[label], self._gold[label])
            | {"support": self._gold[label]}
            for label in self.labels
        }

    def micro(self) -> Metrics:
        return rates(self._right.total(), self._found.total(), self.support)

    @property
    def support(self) -> int:
        return self._gold.total()

    def macro_f1(self) -> float:
        return fmean([each["f1"] for each in self.per_label().values()] or [0.0])


def rates(right: int, found: int, gold: int) -> Metrics:
    return {
        "precision": right / (found or 1),
        "recall": right / (gold or 1),
        "f1": 2 * right / (found + gold or 1),
    }
