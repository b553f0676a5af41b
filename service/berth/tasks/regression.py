"""Regression: a score for a text or a pair."""

from typing import Annotated, ClassVar, NotRequired

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.tasks import heads
from berth.tasks.base import PackedTask, Truncated, with_example
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded
from berth.tasks.sequence import Item, Pairs, as_pair, read_pair, whole_pairs
from berth.tasks.windowing import WINDOWS_MEANING, PairSpan, WindowedRequest
from berth.tokenization.tokenizer import TextOrPair


class RegressRequest(WindowedRequest):
    model_config = with_example(
        inputs={"text": "When is high tide?", "text_pair": "High tide is at noon."}
    )

    inputs: Pairs


class _Score(TypedDict):
    score: Annotated[float, Field(description="The model's raw output.")]
    truncated: Truncated


class ScoredWindow(PairSpan, _Score):
    pass


class Scored(_Score):
    windows: NotRequired[Annotated[list[ScoredWindow], WINDOWS_MEANING]]


def scored(output: Logits, truncated: bool) -> Scored:
    return Scored(score=output.item(), truncated=truncated)


def all_scored(outputs: Logits) -> list[Scored]:
    """The results of inputs that fit, from `[inputs, 1]`."""
    return [{"score": score, "truncated": False} for score in outputs.ravel().tolist()]


class Regression(PackedTask[Item, RegressRequest, Scored]):
    name = "regression"
    head = heads.SEQUENCE
    has_one_output = True
    route = "regress"
    summary = "Score texts or pairs"
    request_type = RegressRequest
    result_type = Scored
    fields: ClassVar = {"text": True, "text_pair": False}

    def check_options(self, request: RegressRequest, budget: RequestBudget) -> None:
        request.check_windows(self.tensorizer, budget)

    def reads_offsets(self, request: RegressRequest) -> bool:
        return request.always_splits

    def whole_texts(self, request: RegressRequest) -> list[TextOrPair] | None:
        return (
            None if request.always_splits else whole_pairs(request.inputs, self.tensorizer.prompt)
        )

    def postprocess(self, request: RegressRequest, outputs: Logits) -> list[Scored]:
        return all_scored(outputs)

    def encode(self, item: Item, request: RegressRequest, budget: RequestBudget) -> Encoded[Scored]:
        reading = read_pair(self.tensorizer, as_pair(item), request, budget)
        return Encoded(reading.rows, lambda outputs: reading.result(np.array(outputs), scored))
