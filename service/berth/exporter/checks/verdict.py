"""Measures how well a reduced precision agrees with fp32, with or without --recheck."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from berth.exporter.checks.close_calls import Call, lower_bound, threshold_for
from berth.tasks import AnyTask
from berth.tasks.agreement import agreement_of
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded

JUDGING, _SETTING = slice(0, None, 2), slice(1, None, 2)


class Answer(NamedTuple):
    result: Any
    margin: float
    tokens: int


@dataclass(frozen=True)
class Rechecking:
    threshold: float
    threshold_rows: int
    int8_agreement: float
    lower_bound: float
    """The lower confidence bound on the share of inputs whose whole answer equals fp32's."""
    inputs_run_again: float
    tokens_run_again: float


@dataclass(frozen=True)
class Verdict:
    agreements: dict[str, float]
    """Agreement by backend, starting with the backend that serves on this machine.

    Empty if the model failed on an input.
    """
    rows: int
    rechecking: Rechecking | None = None

    @property
    def agreement(self) -> float:
        return min(self.agreements.values(), default=0.0)


def as_answer(encoded: Encoded[Any], *, with_margin: bool) -> Encoded[Answer]:
    def decode(outputs: Sequence[Logits]) -> Answer:
        margin = encoded.margin(outputs) if with_margin else 0.0
        return Answer(encoded.decode(outputs), margin, sum(map(len, encoded.rows)))

    return Encoded(encoded.rows, decode, shrink=encoded.shrink, shared=encoded.shared)


def judge(task: AnyTask, exact: list[Answer], reduced: Mapping[str, list[Answer]]) -> Verdict:
    """Measures agreement with fp32 on each backend. `reduced` holds each backend's answers."""
    return Verdict(
        {name: _agreement(task, exact, own) for name, own in reduced.items()}, len(exact)
    )


def judge_rechecking(
    task: AnyTask, exact: list[Answer], reduced: Mapping[str, list[Answer]]
) -> Verdict:
    """Measures agreement with fp32 when close calls run again in fp32.

    Half of the inputs set the threshold, and the other half measure agreement. The worst backend
    decides.
    """
    threshold = max(
        threshold_for(_calls(task, exact[_SETTING], own[_SETTING])) for own in reduced.values()
    )
    threshold_rows, exact = len(exact[_SETTING]), exact[JUDGING]
    first = {name: own[JUDGING] for name, own in reduced.items()}
    final = {
        name: [b if b.margin >= threshold else a for a, b in zip(exact, own, strict=True)]
        for name, own in first.items()
    }
    same = min(sum(call.is_same for call in _calls(task, exact, own)) for own in final.values())
    served = next(iter(first.values()))
    close = [answer for answer in served if answer.margin < threshold]
    rechecking = Rechecking(
        threshold,
        threshold_rows,
        int8_agreement=judge(task, exact, first).agreement,
        lower_bound=lower_bound(same, len(exact)),
        inputs_run_again=len(close) / len(served),
        tokens_run_again=sum(a.tokens for a in close) / sum(a.tokens for a in served),
    )
    return Verdict(judge(task, exact, final).agreements, len(exact), rechecking)


def _agreement(task: AnyTask, exact: list[Answer], reduced: list[Answer]) -> float:
    return agreement_of(task).share([a.result for a in exact], [a.result for a in reduced])


def _calls(task: AnyTask, exact: list[Answer], reduced: list[Answer]) -> list[Call]:
    pairs = zip(exact, reduced, strict=True)
    return [Call(a.margin, b.margin, _agreement(task, [a], [b]) == 1) for a, b in pairs]
