"""Labels that the request brings, scored by an NLI classifier."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, field_validator

from berth.errors import InvalidRequestError, clip
from berth.repository.manifest import Manifest
from berth.tasks import thresholds
from berth.tasks.base import NOT_EMPTY, Encoded, Task, Texts, with_example
from berth.tasks.decisions import THRESHOLD_MEANING, Classified, Decider, decision
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, softmax
from berth.tasks.thresholds import Threshold
from berth.tasks.windowing import Reading, WindowedRequest, span_of, split
from berth.text.tokenizer import Tokens

_SLOT = "{}"

_Phrase = Annotated[str, Field(min_length=1, max_length=1000)]


class ZeroShotRequest(WindowedRequest):
    model_config = with_example(inputs="My parcel is late.", labels=["billing", "delivery"])

    inputs: Texts
    labels: Annotated[list[_Phrase], NOT_EMPTY] = Field(
        description="Your own labels, for an NLI model."
    )
    multi_label: bool = Field(False, description="Score each label on its own.")
    template: _Phrase = Field(
        "This example is {}.", description="The hypothesis, with {} once, where the label goes."
    )
    threshold: Threshold | None = Field(None, description=THRESHOLD_MEANING)

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str]) -> list[str]:
        if len(set(labels)) < len(labels):
            raise ValueError("a label is given twice")
        return labels

    @field_validator("template")
    @classmethod
    def _has_a_slot(cls, template: str) -> str:
        if template.count(_SLOT) != 1:
            raise ValueError(f"must hold {_SLOT} once, where the label goes")
        return template

    @cached_property
    def hypotheses(self) -> list[Tokens]:
        """Filled by the first input, for all of them."""
        return []


class ZeroShot(Task[str, ZeroShotRequest, Classified]):
    name = "zero_shot"
    runs_on = "classification"
    chosen_by = "labels"
    has_margin = True
    route = "zero-shot"
    summary = "Classify texts by labels of your own"
    request_type = ZeroShotRequest
    result_type = Classified
    columns: ClassVar = {"label": str, "confidence": float}

    @classmethod
    def why_unsupported(cls, manifest: Manifest) -> str | None:
        if reason := super().why_unsupported(manifest):
            return reason
        if _entailment(manifest.labels) is None:
            return (
                f"is not an NLI model: none of its labels ({clip(', '.join(manifest.labels))}) "
                "is entailment. If one is, name it with --labels at export."
            )
        return None

    def check_options(self, request: ZeroShotRequest, budget: RequestBudget) -> None:
        budget.check("labels", len(request.labels), "max_labels")
        request.check_windows(self.tensorizer)
        named = thresholds.named_in(request.threshold)
        thresholds.refuse_unknown("threshold", named, request.labels, owner="the request")

    def characters(self, item: str, request: ZeroShotRequest) -> int:
        return super().characters(item, request) * len(request.labels) + sum(
            len(request.template) + len(label) for label in request.labels
        )

    def encode(
        self, item: str, request: ZeroShotRequest, budget: RequestBudget
    ) -> Encoded[Classified]:
        budget.reserve_candidates(len(request.labels))
        read = self._in_windows if request.is_windowed else self._at_once
        reading = read(item, request, budget).checked(request, self.tensorizer)
        budget.reserve_candidates(len(reading.spans) * len(request.labels))
        decider = Decider(
            request.labels, request.multi_label, request.threshold, None, request.aggregate
        )

        def by_window(outputs: Sequence[Logits]) -> Logits:
            logits = np.array(outputs).reshape(len(reading.lengths), len(request.labels), -1)
            return self._confidences(logits, request.multi_label)

        return Encoded(
            reading.rows,
            lambda outputs: reading.result(by_window(outputs), decider.result),
            lambda outputs: decider.margin(by_window(outputs), reading),
        )

    def same_answer(self, ours: Classified, theirs: Classified) -> bool:
        alone = len(ours["scores"]) == 1
        return decision(ours, one_output=alone) == decision(theirs, one_output=alone)

    def _at_once(self, item: str, request: ZeroShotRequest, budget: RequestBudget) -> Reading:
        tensorizer, room = self.tensorizer.cutting(request.truncation_side), self.tensorizer.room(2)
        hypotheses = self._hypotheses(request)
        text = tensorizer.tokenize_to_cut(tensorizer.prompt + item, room)
        # As in transformers, only the text is cut.
        rows = budget.take(
            tensorizer.join(tensorizer.cut(text, room - len(h)), h) for h in hypotheses
        )
        return Reading(rows, len(text) + max(map(len, hypotheses)) > room)

    def _in_windows(self, item: str, request: ZeroShotRequest, budget: RequestBudget) -> Reading:
        """All labels meet the same windows, so that each window's confidences are comparable."""
        tensorizer, hypotheses = self.tensorizer, self._hypotheses(request)
        tokens = budget.read(tensorizer, tensorizer.prompt + item)
        room = tensorizer.room(2) - max(map(len, hypotheses))
        windows = split(item, tokens, room, request.window, tensorizer.prompt)
        rows = budget.take(tensorizer.join(w.tokens, h) for w in windows for h in hypotheses)
        return Reading.in_windows(request, rows, map(span_of, windows), rows_each=len(hypotheses))

    def _hypotheses(self, request: ZeroShotRequest) -> list[Tokens]:
        if not request.hypotheses:
            for index, label in enumerate(request.labels):
                tokens = self.tensorizer.tokenize(request.template.replace(_SLOT, label))
                if len(tokens) >= self.tensorizer.room(2):
                    raise InvalidRequestError(
                        "and the template leave no room for the text in the "
                        f"model's {self.tensorizer.max_length} tokens",
                        field="labels",
                        index=index,
                        joiner=" ",
                    )
                request.hypotheses.append(tokens)
        return request.hypotheses

    def _confidences(self, logits: Logits, multi_label: bool) -> Logits:
        """From `[windows, labels, classes]` to `[windows, labels]`."""
        classes = self.manifest.labels
        entailment = _entailment(classes) or 0
        if not multi_label and logits.shape[1] > 1:
            return softmax(logits[..., entailment])
        opposite = _find(classes, "contradict")
        if opposite is None:
            opposite = -1 if entailment == 0 else 0
        return softmax(logits[..., [opposite, entailment]])[..., 1]


def _entailment(classes: list[str]) -> int | None:
    return _find(classes, "entail") if len(classes) > 1 else None


def _find(classes: list[str], stem: str) -> int | None:
    return next((i for i, name in enumerate(classes) if name.lower().startswith(stem)), None)
