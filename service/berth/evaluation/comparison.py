"""Two models on the same rows, in one pass."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import tee
from typing import Any, Generic, TypeVar

from berth.errors import BerthError
from berth.evaluation.changes import Change, brief_answer, brief_gold
from berth.evaluation.examples import Example, Metrics
from berth.evaluation.pairing import respelled
from berth.evaluation.side import Side
from berth.evaluation.speed import measure_speed
from berth.tasks import heads, task_for
from berth.tasks.agreement import agreement_of

T = TypeVar("T")

# Agreement on an order compares rows with each other, so it cannot stream.
_ORDERED_RESULTS = 1000
_LEAST_TO_ORDER = 3
_TIMED_ROWS = 64


class Reservoir(Generic[T]):
    """A reservoir: an even sample of a stream, and the same one on every run."""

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
        """Each example, with its results and how they differ. One that either fails gets a fault.

        Such a row counts for neither model, so that their metrics are of the same rows.
        """
        streams = zip(*map(Side.results, (self._a, self._b), tee(examples)), strict=True)
        for (for_a, a), (for_b, b) in streams:
            if fault := _fault(for_a.fault, for_b.fault):
                self._failed += 1
                yield replace(for_a, fault=fault), [], None
            else:
                yield for_a, [a, b], self._add(for_a, a, b)

    def report(self) -> Metrics:
        """After `run`, which has warmed both models for the timing here."""
        sides = self._a, self._b
        metrics = [side.scorer.metrics() or None for side in sides]
        speeds, ratio = measure_speed(sides, self._to_time.items)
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
    """Another vocabulary would mask other tokens, and so set each model another test."""
    ours, theirs = (side.runner.model.tensorizer.tokenizer.get_vocab() for side in (a, b))
    if ours != theirs:
        raise BerthError(
            "fill-mask models are compared token by token, and these have different vocabularies."
        )
    return {token_id: token for token, token_id in ours.items()}
