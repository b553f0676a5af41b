"""What each task learns from an example, and how it answers one. The rows are serving's own."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from berth.errors import BerthError
from berth.evaluation.answers import Answer
from berth.evaluation.cells import shown
from berth.evaluation.examples import Example
from berth.tasks import AnyTask
from berth.tasks.base import Encoded, Logits, RequestBudget, RequestLimits
from berth.text.tensorizer import Row

_ANY_LENGTH = RequestLimits(max_request_tokens=2**31)
_CONTEXT = 1


@dataclass(frozen=True, slots=True)
class Lesson:
    row: Row
    targets: dict[str, Any]
    """By the names under which transformers' models take them."""


@dataclass(frozen=True, slots=True)
class Quiz:
    rows: list[Row]
    result: Callable[[Iterable[Logits]], Any]
    """From each row's output to what the task's scorer takes."""


class Teacher(ABC):
    def __init__(self, task: AnyTask, options: dict[str, Any]) -> None:
        """`options` are those of the requests that the model is scored on."""
        self.task, self.options = task, options

    @abstractmethod
    def lessons(self, example: Example) -> list[Lesson]: ...

    def vary(self, lesson: Lesson, seed: Sequence[int]) -> Lesson:
        """The lesson as it is given in one epoch."""
        return lesson

    def quiz(self, example: Example) -> Quiz:
        encoded = self._encode(example)
        return Quiz(encoded.rows, lambda outputs: encoded.decode(list(outputs)))

    def _encode(self, example: Example) -> Encoded[Any]:
        for field, text in example.texts.items():
            if field in ("question", "context") and not text:
                raise BerthError(f"the {field} is empty")
        request = self.task.request_type(inputs=[example.texts], **self.options)
        return self.task.encode(request.inputs[0], request, RequestBudget(_ANY_LENGTH))


class WholeTexts(Teacher):
    """Classification and regression."""

    def lessons(self, example: Example) -> list[Lesson]:
        gold, manifest = example.gold, self.task.manifest
        if manifest.multi_label:
            gold = np.array([name in gold for name in manifest.labels], np.float32)
        elif manifest.labels:
            gold = manifest.labels.index(gold)
        elif abs(gold) > np.finfo(np.float32).max ** 0.25:
            raise BerthError(f"the score {gold:g} is too large to learn. Scale the scores down")
        return [Lesson(row, {"labels": gold}) for row in self._encode(example).rows]


class Spans(Teacher):
    """A window that lacks the answer learns to point at its first token, which stands for none."""

    def lessons(self, example: Example) -> list[Lesson]:
        rows = self._encode(example).rows
        start, end = _place(example.texts["context"], example.gold) if example.gold else (0, 0)
        covered = [
            row.positions[
                (row.sources == _CONTEXT) & (row.offsets[:, 0] < end) & (row.offsets[:, 1] > start)
            ]
            for row in rows
        ]
        # An answer that no window holds whole is learnt from the one that holds most of it.
        most = max(map(len, covered))
        if example.gold and not most:
            raise BerthError("the tokenizer makes no token of the answer")
        spans = (found[[0, -1]].tolist() if len(found) == most > 0 else (0, 0) for found in covered)
        return [
            Lesson(row, {"start_positions": first, "end_positions": last})
            for row, (first, last) in zip(rows, spans, strict=True)
        ]


def _place(context: str, answers: list[Answer]) -> tuple[int, int]:
    """Where the first answer that is in the context stands.

    Files' own places are often a little out, so the nearest is taken. With none, a whole word
    goes before a part of one.
    """
    for written, stated in answers:
        text = written.strip()
        starts = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)]
        if not starts:
            continue
        if stated is None:
            word = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
            stated = word.start() if word else 0
        _, start = min((abs(start - stated), start) for start in starts)
        return start, start + len(text)
    raise BerthError(f"the answer {shown(answers[0].text)} is not in the context")
