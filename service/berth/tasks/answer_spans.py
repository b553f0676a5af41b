"""Ranks answer spans over all the windows of one context.

Logits of different windows are not comparable as they are, so each is taken relative to its own
window's first token, which stands for "no answer". One softmax then runs over the whole context.
For a single window, this is the usual product of a start and an end probability.
"""

from collections.abc import Iterator, Sequence
from heapq import merge

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from berth.tasks.base import Logits, best_first
from berth.text.tensorizer import Row

_CONTEXT = 1
_FIRST_LOOK = 16


class SpanRanking:
    def __init__(
        self, rows: Sequence[Row], spans: Sequence[slice], outputs: Sequence[Logits]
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

    def best_first(self, max_tokens: int) -> Iterator[tuple[int, int, float]]:
        """The first token, last token and confidence of every span, computed as they are needed."""
        windows = (
            _window_spans(margins, span.start, max_tokens)
            for span, margins in zip(self._spans, self._margins, strict=True)
        )
        for margin, first, last in merge(*windows, reverse=True):
            yield first, last, self._confidence(margin)

    def _confidence(self, margin: float) -> float:
        return float(np.exp(min(0.0, margin - self._log_total)))


def _window_spans(
    margins: Logits, origin: int, max_tokens: int
) -> Iterator[tuple[float, int, int]]:
    given, wanted = 0, _FIRST_LOOK
    while len(margins):
        # Only the best few are kept between looks: a long context has hundreds of windows.
        best = _best_spans(margins, min(max_tokens, len(margins)), wanted)
        for margin, first, last in best[given:]:
            yield margin, origin + first, origin + last
        if len(best) < wanted:
            return
        given, wanted = wanted, wanted * 8


def _best_spans(margins: Logits, width: int, count: int) -> list[tuple[float, int, int]]:
    ends = np.concatenate([margins[:, 1], np.full(width - 1, -np.inf)])
    scores = (margins[:, :1] + sliding_window_view(ends, width)).ravel()
    return [
        (float(scores[index]), index // width, index // width + index % width)
        for index in best_first(scores, count)
        if scores[index] > -np.inf
    ]
