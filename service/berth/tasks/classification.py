"""Labels for a text or a pair."""

from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar, NotRequired

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.errors import InvalidRequestError
from berth.tasks import heads, margins
from berth.tasks.base import (
    Confidence,
    Count,
    Encoded,
    Logits,
    RequestBudget,
    Task,
    Truncated,
    share_equal,
    sigmoid,
    softmax,
    with_example,
)
from berth.tasks.sequence import SequenceRequest, TextPair, average_by_length, encode_rows

DEFAULT_THRESHOLD = 0.5


class ClassifyRequest(SequenceRequest):
    model_config = with_example(inputs=["A warm, funny film.", "I want a refund."])

    top_k: Count | None = Field(None, description="Labels in `scores`; all if left out.")
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Multi-label models only: the least confidence for `labels`; 0.5 if left out.",
    )


class LabelScore(TypedDict):
    label: str
    confidence: Confidence


class Classified(TypedDict):
    label: str
    label_id: int
    confidence: Confidence
    scores: Annotated[list[LabelScore], Field(description="Best first.")]
    labels: NotRequired[
        Annotated[list[str], Field(description="Multi-label models: all at or above `threshold`.")]
    ]
    truncated: Truncated


class Classification(Task[TextPair, ClassifyRequest, Classified]):
    name = "classification"
    head = heads.SEQUENCE
    has_labels = True
    has_margin = True
    route = "classify"
    summary = "Classify texts or pairs"
    request_type = ClassifyRequest
    result_type = Classified
    fields: ClassVar = {"text": True, "text_pair": False}
    columns: ClassVar = {"label": str, "confidence": float}
    agreement_on = "labels"
    min_agreement = 0.98

    def check_options(self, request: ClassifyRequest, budget: RequestBudget) -> None:
        if request.threshold is not None and not self.manifest.multi_label:
            raise InvalidRequestError(
                "only for multi-label models, and this model picks one label", field="threshold"
            )

    def reads_offsets(self, request: SequenceRequest) -> bool:
        return request.overflow == "window"

    def encode(
        self, item: TextPair, request: ClassifyRequest, budget: RequestBudget
    ) -> Encoded[Classified]:
        rows = encode_rows(self.tensorizer, item, request, budget)
        activation, threshold = self.activation(request), request.threshold
        if self.manifest.multi_label and threshold is None:
            threshold = DEFAULT_THRESHOLD

        def decode(outputs: Sequence[Logits]) -> Classified:
            confidences = average_by_length(activation(np.array(outputs)), rows).tolist()
            labels, truncated = self.manifest.labels, rows[0].truncated
            return classified(labels, confidences, truncated, request.top_k, threshold)

        def margin(outputs: Sequence[Logits]) -> float:
            # By the model's own activation: a client's choice may give no probabilities.
            if not self._scores_each_alone:
                return margins.probability_lead(average_by_length(softmax(np.array(outputs)), rows))
            confidences = average_by_length(sigmoid(np.array(outputs)), rows)
            cut = DEFAULT_THRESHOLD if threshold is None else threshold
            return margins.lead_or_distance_to(cut, confidences)

        return Encoded(rows, decode, margin)

    def activation(self, request: ClassifyRequest) -> Callable[[Logits], Logits]:
        return sigmoid if self._scores_each_alone else softmax

    @property
    def _scores_each_alone(self) -> bool:
        # A softmax over a single output would always say 1.
        return self.manifest.multi_label or len(self.manifest.labels) == 1

    def predictions(self, result: Classified) -> list[tuple[str, float]]:
        return [(result["label"], result["confidence"])]

    def agreement(self, expected: Sequence[Classified], actual: Sequence[Classified]) -> float:
        def decision(result: Classified) -> object:
            if len(self.manifest.labels) == 1:
                return result["confidence"] >= DEFAULT_THRESHOLD
            return set(result.get("labels", [result["label"]]))

        return share_equal(map(decision, expected), map(decision, actual))

    def sample_warning(self, results: Sequence[Classified]) -> str | None:
        all_as_first = self.agreement(results, [results[0]] * len(results)) == 1
        return "gives every row the same label" if all_as_first else None


def classified(
    labels: Sequence[str],
    confidences: list[float],
    truncated: bool,
    top_k: int | None = None,
    threshold: float | None = None,
) -> Classified:
    """With a `threshold`, the result is a multi-label one."""
    ranking = sorted(range(len(labels)), key=confidences.__getitem__, reverse=True)
    result = Classified(
        label=labels[ranking[0]],
        label_id=ranking[0],
        confidence=confidences[ranking[0]],
        scores=[LabelScore(label=labels[i], confidence=confidences[i]) for i in ranking[:top_k]],
        truncated=truncated,
    )
    if threshold is not None:
        result["labels"] = [labels[i] for i in ranking if confidences[i] >= threshold]
    return result
