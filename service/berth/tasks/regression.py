"""A score for a text or a pair."""

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.tasks import heads
from berth.tasks.base import (
    Encoded,
    Logits,
    RequestBudget,
    Task,
    Truncated,
    with_example,
)
from berth.tasks.sequence import SequenceRequest, TextPair, average_by_length, encode_rows


class RegressRequest(SequenceRequest):
    model_config = with_example(
        inputs={"text": "When is high tide?", "text_pair": "High tide is at noon."}
    )


class Scored(TypedDict):
    score: Annotated[float, Field(description="The model's raw output.")]
    truncated: Truncated


def are_close(ours: Scored, theirs: Scored) -> bool:
    return math.isclose(ours["score"], theirs["score"], rel_tol=0.05, abs_tol=0.05)


class Regression(Task[TextPair, RegressRequest, Scored]):
    name = "regression"
    head = heads.SEQUENCE
    has_one_output = True
    route = "regress"
    summary = "Score texts or pairs"
    request_type = RegressRequest
    result_type = Scored
    fields: ClassVar = {"text": True, "text_pair": False}
    columns: ClassVar = {"score": float}
    agreement_on = "rank order"
    min_agreement = 0.98

    def reads_offsets(self, request: SequenceRequest) -> bool:
        return request.overflow == "window"

    def encode(
        self, item: TextPair, request: RegressRequest, budget: RequestBudget
    ) -> Encoded[Scored]:
        rows = encode_rows(self.tensorizer, item, request, budget)

        def decode(outputs: Sequence[Logits]) -> Scored:
            score = average_by_length(np.array(outputs), rows).item()
            return Scored(score=score, truncated=rows[0].truncated)

        return Encoded(rows, decode)

    def same_answer(self, ours: Scored, theirs: Scored) -> bool:
        return are_close(ours, theirs)

    def agreement(self, expected: Sequence[Scored], actual: Sequence[Scored]) -> float:
        """The share of pairs of inputs that both put in the same order."""
        scores = np.array(
            [[result["score"] for result in results] for results in (expected, actual)]
        )
        same = 0
        for index in range(1, len(expected)):
            ours, theirs = np.sign(scores[:, :index] - scores[:, [index]])
            same += int(np.count_nonzero(ours == theirs))
        return same / math.comb(len(expected), 2)
