"""Compares two models on the same rows: first their agreement, and then their speed."""

import random
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile, tee
from statistics import median
from typing import Any, Generic, TypeVar

from berth.errors import BerthError
from berth.evaluation.changes import Change, brief_answer, brief_gold
from berth.evaluation.examples import Example, Metrics, Scorer
from berth.evaluation.pairing import respelled
from berth.library.runner import Options, Runner
from berth.tasks import heads, task_for
from berth.tasks.agreement import agreement_of

T = TypeVar("T")

# Agreement on an order compares rows with each other, so it cannot stream.
_ORDERED_RESULTS = 1000
_LEAST_TO_ORDER = 3
_TIMED_ROWS = 64
_TIMED_CHARACTERS = 16_000
_SINGLE_ROWS = 16
_MOST_ROUNDS = 8
_ENOUGH_SECONDS = 5


class Reservoir(Generic[T]):
    """A reservoir sample: a uniform sample of a stream, which is the same on every run."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self._size, self._seen, self._random = size, 0, random.Random(0)

    def add(self, item: T) -> None:
        self._seen += 1
        # Inserting at random leaves no trace of the file's order, so any first few are a sample.
        if (place := self._random.randrange(self._seen)) < self._size:
            if len(self.items) < self._size:
                self.items.insert(place, item)
            else:
                self.items[place] = item


@dataclass(frozen=True)
class Side:
    """One of the two models."""

    name: str
    runner: Runner
    scorer: Scorer[Any]
    options: Options

    def results(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Any]]:
        return self.scorer.results(self.runner, examples, self.options)


class Comparison:
    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b, model = a, b, a.runner.model
        self._task = model.bind(task_for(model.manifest, a.options))
        self._rule = agreement_of(self._task, a.options, b.runner.model.manifest)
        self._vocabulary = _shared_vocabulary(a, b) if model.task.head is heads.MASK else {}
        self._rows = self._failed = self._changed = self._fixed = self._broken = 0
        self._to_time: Reservoir[Example] = Reservoir(_TIMED_ROWS)
        self._to_order: Reservoir[tuple[Any, Any]] = Reservoir(_ORDERED_RESULTS)
        self._has_verdicts = False

    def run(
        self, examples: Iterable[Example]
    ) -> Iterator[tuple[Example, list[Any], Change | None]]:
        """Yield each example, with both results and how they differ.

        If either model fails on an example, it gets a fault and counts for neither, so that both
        models' metrics cover the same rows.
        """
        streams = zip(*map(Side.results, (self._a, self._b), tee(examples)), strict=True)
        for (for_a, a), (for_b, b) in streams:
            if fault := _fault(for_a.fault, for_b.fault):
                self._failed += 1
                yield replace(for_a, fault=fault), [], None
            else:
                yield for_a, [a, b], self._add(for_a, a, b)

    def report(self) -> Metrics:
        """Time both models and build the report. Call it after `run`, which warms them up."""
        sides = self._a, self._b
        metrics = [side.scorer.metrics() or None for side in sides]
        speeds, ratio = _measure_speed(sides, self._to_time.items)
        return {
            **{
                key: {"model": side.name, "metrics": figures, **speed}
                for key, side, figures, speed in zip("ab", sides, metrics, speeds, strict=True)
            },
            "speed_ratio": ratio,
            "rows": self._rows,
            "failed": self._failed,
            **self._agreement(),
        }

    def _agreement(self) -> Metrics:
        share = None
        if self._task.has_margin:
            share = 1 - self._changed / self._rows
        elif len(self._to_order.items) >= _LEAST_TO_ORDER:
            share = self._rule.share(*zip(*self._to_order.items, strict=True))
        return {
            "agreement": share,
            "agreement_on": "answers" if self._task.has_margin else self._rule.on,
            "changed": self._changed,
            **({"fixed": self._fixed, "broken": self._broken} if self._has_verdicts else {}),
        }

    def _add(self, example: Example, a: Any, b: Any) -> Change | None:
        scorer = self._a.scorer
        b = respelled(b, scorer.predicted_labels)
        a_is_right, b_is_right = scorer.add(example.gold, a), self._b.scorer.add(example.gold, b)
        ours, theirs = scorer.task_results(a), scorer.task_results(b)
        pairs = list(zip(ours, theirs, strict=True))
        self._rows += 1
        self._has_verdicts = a_is_right is not None
        self._to_time.add(example)
        if not self._task.has_margin:
            for pair in pairs:
                self._to_order.add(pair)
        if a_is_right == b_is_right and all(self._is_same(*pair) for pair in pairs):
            return None
        verdict = None if a_is_right == b_is_right else "fixed" if b_is_right else "broken"
        self._changed += 1
        self._fixed += verdict == "fixed"
        self._broken += verdict == "broken"
        first, second = (brief_answer(results, self._vocabulary) for results in (ours, theirs))
        return Change(example.place, example.texts, brief_gold(example), first, second, verdict)

    def _is_same(self, ours: Any, theirs: Any) -> bool:
        if "masks" in ours:  # A text may have no token to mask, and then no share to take.
            return brief_answer([ours], self._vocabulary) == brief_answer(
                [theirs], self._vocabulary
            )
        return self._rule.is_same(ours, theirs)


def _fault(of_a: str | None, of_b: str | None) -> str | None:
    if of_a == of_b:
        return of_a
    return f"B: {of_b}" if of_b else f"A: {of_a}"


def _shared_vocabulary(a: Side, b: Side) -> dict[int, str]:
    """The vocabulary by id. Both models must share it, or different tokens would be masked."""
    ours, theirs = (side.runner.model.tensorizer.tokenizer.get_vocab() for side in (a, b))
    if ours != theirs:
        raise BerthError(
            "fill-mask models are compared token by token, and these have different vocabularies."
        )
    return {token_id: token for token, token_id in ours.items()}


def _measure_speed(sides: Sequence[Side], sample: Sequence[Example]) -> tuple[list[Metrics], float]:
    """Each side's figures, and B's throughput as a multiple of A's, in interleaved rounds."""
    sizes = accumulate(sum(map(len, example.texts.values())) for example in sample)
    rows = sample[: max(1, len(list(takewhile(lambda size: size <= _TIMED_CHARACTERS, sizes))))]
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
