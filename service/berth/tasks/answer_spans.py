"""Ranks answer spans over all the windows of one context.

Logits of different windows are not comparable as they are, so each is taken relative to its own
window's first token, which stands for "no answer". One softmax then runs over the whole context.
For a single window, this is the usual product of a start and an end probability.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from heapq import nlargest
from operator import itemgetter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from berth.tasks.logits import Logits, best_first
from berth.tokenization.tensorizer import TokenSequence
from berth.tokenization.tokenizer import Integers

Span = tuple[int, int]
"""An answer's start and end, in characters."""
Extent = Callable[[int], Span]
"""Maps a context token to the characters that it adds to an answer, such as its whole word.

A blank token gives an empty span.
"""

_CONTEXT = 1
_GROWTH = 8


class SpanRanking:
    def __init__(
        self, rows: Sequence[TokenSequence], spans: Sequence[slice], outputs: Sequence[Logits]
    ) -> None:
        """`spans` says which of the context's tokens each row holds."""
        self._spans = spans
        self._margins = [
            output[row.positions[row.sources == _CONTEXT]].astype(np.float64) - output[0]
            for row, output in zip(rows, outputs, strict=True)
        ]
        # A token in two windows counts once. The spare last entry is "no answer".
        strongest = np.full((spans[-1].stop + 1, 2), -np.inf)
        strongest[-1] = 0
        for span, margins in zip(spans, self._margins, strict=True):
            strongest[span] = np.maximum(strongest[span], margins)
        self._log_total = float(np.logaddexp.reduce(strongest, axis=0).sum())

    @property
    def no_answer_confidence(self) -> float:
        return self._confidence(0.0)

    def best(self, count: int, max_tokens: int, extent: Extent) -> list[tuple[Span, float]]:
        """Distinct answers, best first, each with the confidence of its best token span."""
        found = self._search(count, max_tokens, extent)
        return [(span, self._confidence(score)) for span, score in found.items()]

    def lead(self, max_tokens: int, extent: Extent, *, allow_no_answer: bool) -> float:
        """The best answer's margin over the runner-up. Either may be "no answer"."""
        scores = list(self._search(2, max_tokens, extent).values())
        scores = sorted([*scores, 0.0] if allow_no_answer else scores)
        return scores[-1] - scores[-2] if len(scores) > 1 else math.inf

    def _search(self, count: int, max_tokens: int, extent: Extent) -> dict[Span, float]:
        found: dict[Span, float] = {}
        bounds = [margins.max(axis=0, initial=-np.inf).sum() for margins in self._margins]
        for index in best_first(np.array(bounds), len(bounds)):
            floor = min(found.values()) if len(found) == count else -np.inf
            if bounds[index] <= floor:
                break
            window = _Window(self._margins[index], self._spans[index].start, max_tokens, extent)
            for span, margin in window.best(count, floor):
                found[span] = max(margin, found.get(span, margin))
            found = dict(nlargest(count, found.items(), key=itemgetter(1)))
        return found

    def _confidence(self, margin: float) -> float:
        return float(np.exp(min(0.0, margin - self._log_total)))


class _Window:
    def __init__(self, margins: Logits, origin: int, max_tokens: int, extent: Extent) -> None:
        self._origin, self._extent = origin, extent
        self._width = min(max_tokens, len(margins))
        ends = np.concatenate([margins[:, 1], np.full(self._width - 1, -np.inf)])
        self._scores = (margins[:, :1] + sliding_window_view(ends, self._width)).ravel()

    def best(self, count: int, floor: float) -> Iterator[tuple[Span, float]]:
        """Up to `count` different answers that score above `floor`."""
        eligible, tried = np.flatnonzero(self._scores > floor), 0
        # Thousands of spans may give the same words, so each round tries a larger set.
        while tried < len(eligible):
            tried = tried * _GROWTH or count
            chosen = eligible[best_first(self._scores[eligible], tried)]
            firsts, lengths = np.divmod(chosen, self._width)
            starts, ends = self._characters(firsts, firsts + lengths)
            real = np.flatnonzero(starts < ends)
            keys = starts[real] * (ends.max() + 1) + ends[real]
            distinct = np.sort(real[np.unique(keys, return_index=True)[1]])[:count]
            if len(distinct) == count or tried >= len(eligible):
                for at in distinct:
                    yield (int(starts[at]), int(ends[at])), float(self._scores[chosen[at]])
                return

    def _characters(self, firsts: Integers, lasts: Integers) -> tuple[Integers, Integers]:
        lowest = int(firsts.min())
        tokens = range(self._origin + lowest, self._origin + int(lasts.max()) + 1)
        starts, ends = np.array([self._extent(token) for token in tokens]).T
        # A span that starts on a blank token starts at the next word, and likewise for its end.
        blank = starts == ends
        starts = np.minimum.accumulate(np.where(blank, ends.max(), starts)[::-1])[::-1]
        ends = np.maximum.accumulate(np.where(blank, 0, ends))
        return starts[firsts - lowest], ends[lasts - lowest]
