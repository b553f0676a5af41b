"""Zero-shot classification: an NLI model scores the labels that the request brings."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field, field_validator

from berth.errors import InvalidRequestError, clip
from berth.repository.manifest import Manifest
from berth.tasks.base import DISTINCT_LABELS, NOT_EMPTY, Count, Task, Texts, with_example
from berth.tasks.decisions import Classified, Decider
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, softmax
from berth.tasks.passages import FlaggingRequest, Search, split_passages
from berth.tasks.prepared import Encoded
from berth.tasks.windowing import Aggregate, Reading, is_read_at_once, span_of, split
from berth.tokenization.tokenizer import Tokens

_SLOT = "{}"

_Phrase = Annotated[str, Field(min_length=1, max_length=1000)]


class ZeroShotRequest(FlaggingRequest):
    model_config = with_example(inputs="My parcel is late.", labels=["billing", "delivery"])

    inputs: Texts
    labels: Annotated[list[_Phrase], NOT_EMPTY, DISTINCT_LABELS] = Field(
        default_factory=list,
        description="Your own labels, for an NLI model. Needed unless the version stores some.",
    )
    top_k: Count | None = Field(None, description="How many labels `scores` lists. Default: all.")
    multi_label: bool = Field(False, description="Score each label on its own.")
    template: _Phrase = Field(
        "This example is {}.", description="The hypothesis, with {} once, where the label goes."
    )

    @field_validator("inputs", mode="before")
    @classmethod
    def _as_texts(cls, inputs: object) -> object:
        """Unwraps `{"text": ...}`, since a version that stores `labels` answers /v1/classify."""
        items = inputs if isinstance(inputs, list) else [inputs]
        return [i["text"] if isinstance(i, dict) and i.keys() == {"text"} else i for i in items]

    @field_validator("template")
    @classmethod
    def _has_a_slot(cls, template: str) -> str:
        if template.count(_SLOT) != 1:
            raise ValueError(f"must hold {_SLOT} once, where the label goes")
        return template

    @cached_property
    def hypotheses(self) -> list[Tokens]:
        """A cache of each label's tokenized hypothesis, filled when the first input is encoded."""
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
        if not request.labels:
            raise InvalidRequestError("Field required", field="labels")
        budget.check("labels", len(request.labels), "max_labels")
        request.check_windows(self.tensorizer, budget)

    def check_labels(self, request: ZeroShotRequest, elsewhere: Collection[str]) -> None:
        if request.labels == self.manifest.defaults.get("labels"):
            request.check_labels(request.labels, elsewhere)
        else:
            request.check_labels(request.labels, owner="the request")

    def characters(self, item: str, request: ZeroShotRequest) -> int:
        return super().characters(item, request) * len(request.labels) + sum(
            len(request.template) + len(label) for label in request.labels
        )

    def encode(
        self, item: str, request: ZeroShotRequest, budget: RequestBudget
    ) -> Encoded[Classified]:
        budget.reserve_candidates(len(request.labels))
        decider = Decider(
            request.labels, request.multi_label, request.threshold, request.top_k, request.aggregate
        )
        tensorizer, hypotheses = self.tensorizer, self._hypotheses(request)
        # All labels meet the same windows, so that each window's confidences are comparable.
        room = tensorizer.room(2) - max(map(len, hypotheses))
        reading = self._read(item, room, request, budget, decider.usual_aggregate)
        budget.reserve_candidates(len(reading.spans) * len(request.labels))

        def by_window(outputs: Sequence[Logits]) -> Logits:
            logits = np.array(outputs)
            logits = logits.reshape(-1, len(request.labels), logits.shape[-1])
            return self._confidences(logits, request.multi_label)

        whole = Encoded(
            reading.rows,
            lambda outputs: reading.result(by_window(outputs), decider.result),
            lambda outputs: decider.margin(by_window(outputs), reading),
        )
        if not request.flag:
            return whole
        size = request.passage_size
        passages = (
            (span_of(passage), [tensorizer.join(passage.tokens, h) for h in hypotheses])
            for passage in split_passages(tensorizer, item, room, size, tensorizer.prompt, budget)
        )
        return Search(decider, request.flag, by_window, by_window).added_to(whole, passages, budget)

    def _read(
        self,
        item: str,
        room: int,
        request: ZeroShotRequest,
        budget: RequestBudget,
        usual: Aggregate,
    ) -> Reading:
        """Pair the text with each hypothesis.

        `room` is what the longest one leaves for the text.
        """
        tensorizer, hypotheses = (
            self.tensorizer.cutting(request.truncation_side),
            request.hypotheses,
        )
        prompt, all_room = tensorizer.prompt, tensorizer.room(2)
        if not request.always_splits:
            text = tensorizer.tokenize_to_cut(prompt + item, all_room)
            if is_read_at_once(request, tensorizer, fits=len(text) <= room):
                # As in transformers, only the text is cut.
                rows = budget.take(
                    tensorizer.join(tensorizer.cut(text, all_room - len(h)), h) for h in hypotheses
                )
                return Reading(rows, len(text) > room)
        windowing, tokens = request.windowing(usual), budget.read(tensorizer, prompt + item)
        windows = budget.listed(split(item, tokens, room, windowing.size, prompt))
        rows = budget.take_windows(
            tensorizer.join(w.tokens, h) for w in windows for h in hypotheses
        )
        return Reading.in_windows(windowing, rows, map(span_of, windows), rows_each=len(hypotheses))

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
