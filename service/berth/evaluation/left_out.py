"""The rows that a run leaves out because they have no label."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator

from berth.evaluation.examples import Example

logger = logging.getLogger(__name__)

_MOST_SHOWN = 5


class LeftOut:
    def __init__(self) -> None:
        self.rows = 0
        """The number of rows seen, including those left out."""
        self._reasons: Counter[str | None] = Counter()
        self._places: list[str] = []

    @property
    def count(self) -> int:
        return self._reasons.total()

    def sift(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Count and drop the unlabelled examples. Yield the others, bad ones included."""
        for example in examples:
            self.rows += 1
            if not example.is_unlabelled:
                yield example
                continue
            self._reasons[example.fault] += 1
            if len(self._places) < _MOST_SHOWN:
                self._places.append(example.place)

    def report(self, source: str) -> None:
        if not self.count:
            return
        logger.warning(
            "Skipping %d of the %d rows of %s, which have no label: %s.",
            *(self.count, self.rows, source, first_few(self._places, self.count)),
        )
        for reason, count in self._reasons.most_common(_MOST_SHOWN):
            logger.warning("In %d of them, %s.", count, reason)


def first_few(places: list[str], count: int) -> str:
    """The first of `count` places, and how many more there are."""
    more = f" and {count - _MOST_SHOWN} more" if count > _MOST_SHOWN else ""
    return ", ".join(places[:_MOST_SHOWN]) + more
