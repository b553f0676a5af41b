"""A score for a text or a pair."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from berth.tasks.base import Allowance, Encoded, Logits, Task, Truncated
from berth.tasks.sequence import SequenceRequest, TextPair, average_by_length, encode_rows


class RegressRequest(SequenceRequest):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"inputs": {"text": "When is high tide?", "text_pair": "High tide is at noon."}}
            ]
        }
    )


class Scored(TypedDict):
    score: Annotated[float, Field(description="The model's raw output.")]
    truncated: Truncated


class Regression(Task[TextPair, RegressRequest, Scored]):
    name = "regression"
    route = "regress"
    summary = "Score texts or pairs"
    request_type = RegressRequest
    result_type = Scored

    def encode(
        self, item: TextPair, request: RegressRequest, allowance: Allowance
    ) -> Encoded[Scored]:
        rows = encode_rows(self.tensorizer, item, request, allowance)

        def decode(outputs: Sequence[Logits]) -> Scored:
            score = average_by_length(np.array(outputs), rows).item()
            return Scored(score=score, truncated=rows[0].truncated)

        return Encoded(rows, decode)
