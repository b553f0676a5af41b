"""Confidence metrics: calibration error, and the effect of each threshold."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from berth.evaluation.counts import rates
from berth.evaluation.examples import Metrics

# Fine-tuned models put most rows above 0.9, so the steps shrink there.
THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_BIN_EDGES = [step / 10 for step in range(1, 10)]


class Calibration:
    """Expected calibration error, over ten bins of equal width."""

    def __init__(self) -> None:
        self._excess = [0.0] * (len(_BIN_EDGES) + 1)
        self._count = 0

    def add(self, confidence: float, is_right: bool) -> None:
        self._excess[bisect_left(_BIN_EDGES, confidence)] += confidence - is_right
        self._count += 1

    def error(self) -> float:
        return sum(map(abs, self._excess)) / self._count


class Sweep:
    """Counts the predictions that reach each threshold, and the right ones among them."""

    def __init__(self) -> None:
        self._found = [0] * (len(THRESHOLDS) + 1)
        self._right = [0] * (len(THRESHOLDS) + 1)

    def add(self, confidence: float, is_right: bool) -> None:
        reached = bisect_right(THRESHOLDS, confidence)
        self._found[reached] += 1
        self._right[reached] += is_right

    @property
    def count(self) -> int:
        return sum(self._found)

    def coverage(self, above: float) -> dict[str, Metrics]:
        """Coverage and accuracy by threshold, for one prediction per row.

        Thresholds up to `above` are left out, since every row reaches them.
        """
        return {
            str(threshold): covered(right, found, self.count)
            for threshold, right, found in self._totals()
            if threshold > above
        }

    def precision_and_recall(self, gold: int, least: float = 0) -> dict[str, Metrics]:
        """Precision, recall and F1 by threshold.

        Thresholds below `least` are left out, since such predictions were never seen.
        """
        return {
            str(threshold): rates(right, found, gold)
            for threshold, right, found in self._totals()
            if threshold >= least
        }

    def _totals(self) -> Iterable[tuple[float, int, int]]:
        for reached, threshold in enumerate(THRESHOLDS, 1):
            yield threshold, sum(self._right[reached:]), sum(self._found[reached:])


def covered(right: int, answered: int, rows: int) -> Metrics:
    return {"coverage": answered / rows, "covered_accuracy": right / answered if answered else None}
