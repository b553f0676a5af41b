"""The speed of two warm models on the same rows, in interleaved rounds."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, takewhile
from statistics import median

from berth.evaluation.examples import Example, Metrics
from berth.evaluation.side import Side

_CHARACTERS = 16_000
_SINGLE_ROWS = 16
_MOST_ROUNDS = 8
_ENOUGH_SECONDS = 5


def measure_speed(sides: Sequence[Side], sample: Sequence[Example]) -> tuple[list[Metrics], float]:
    """Each side's figures, and B's throughput as a multiple of A's."""
    sizes = accumulate(sum(map(len, example.texts.values())) for example in sample)
    rows = sample[: max(1, len(list(takewhile(lambda size: size <= _CHARACTERS, sizes))))]
    together: list[list[float]] = [[], []]
    alone: list[list[float]] = [[], []]
    # A runtime may compile or allocate for each shape that it has not yet seen.
    for side in sides:
        _time(side, rows)
    started = time.perf_counter()
    # Each goes first as often as the other, so that a drift in the machine's speed favours neither.
    while len(together[0]) < _MOST_ROUNDS:
        for index in (0, 1, 1, 0):
            together[index].append(_time(sides[index], rows))
        if time.perf_counter() - started > _ENOUGH_SECONDS:
            break
    for row in rows[:_SINGLE_ROWS]:
        seconds = [_time(sides[index], [row]) for index in (0, 1, 1, 0)]
        alone[0].append(min(seconds[0], seconds[3]))
        alone[1].append(min(seconds[1], seconds[2]))
    figures = [
        {"rows_per_second": len(rows) / median(batches), "latency_ms": 1000 * median(singles)}
        for batches, singles in zip(together, alone, strict=True)
    ]
    return figures, median(a / b for a, b in zip(*together, strict=True))


def _time(side: Side, rows: Sequence[Example]) -> float:
    started = time.perf_counter()
    deque(side.results(rows), 0)
    return time.perf_counter() - started
