"""Answer spans from a context of any length."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Annotated, ClassVar, NotRequired

from pydantic import Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from berth.errors import InvalidRequestError
from berth.tasks import heads
from berth.tasks.answer_spans import Extent, SpanRanking
from berth.tasks.base import (
    NOT_EMPTY,
    WHOLE,
    Confidence,
    Count,
    Request,
    Strict,
    Task,
    Truncated,
    one_or_many,
    with_example,
)
from berth.tasks.limits import RequestBudget, RequestLimits
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded
from berth.tokenization import windows
from berth.tokenization.spans import whole_words, without_spaces
from berth.tokenization.tokenizer import Tokens

DEFAULT_WINDOW = 384


class Question(Strict):
    question: str = Field(min_length=1)
    context: str = Field(min_length=1)


class AnswerRequest(Request):
    model_config = with_example(
        inputs={"question": "Where is the key?", "context": "The key is under the mat."}
    )

    inputs: Annotated[list[Question], NOT_EMPTY, one_or_many(Question)]
    top_k: Count = Field(1, description="How many answers to return for each input.")
    max_answer_length: Count = Field(30, description="The longest answer, in tokens.")
    max_length: Annotated[int, Field(ge=8), WHOLE] | None = Field(
        None,
        description="Tokens in a window, question included. "
        "If left out: 384, or the model's limit where that is lower.",
    )
    stride: Annotated[int, Field(ge=0), WHOLE] = Field(
        128,
        description="Tokens that neighbouring windows share; at most half of a window's context.",
    )
    allow_no_answer: bool = Field(
        False, description="Return no answer if the model prefers that in every window."
    )
    max_question_length: Count | None = Field(
        None, description="Truncate the question to this many tokens."
    )
    whole_words: bool = Field(True, description="Extend each answer to whole words.")


class Answer(TypedDict):
    text: str
    start: int
    end: int
    confidence: Confidence


class Answered(TypedDict):
    answers: Annotated[list[Answer], Field(description="Best first; context[start:end] == text.")]
    no_answer_confidence: NotRequired[
        Annotated[Confidence, Field(description="Only with `allow_no_answer`.")]
    ]
    truncated: Truncated


class QuestionAnswering(Task[Question, AnswerRequest, Answered]):
    name = "question_answering"
    head = heads.ANSWER
    has_margin = True
    route = "answer"
    summary = "Find answers in contexts"
    request_type = AnswerRequest
    result_type = Answered
    fields: ClassVar = {"question": True, "context": True}

    def check_options(self, request: AnswerRequest, budget: RequestBudget) -> None:
        budget.check("top_k", request.top_k, "max_top_k")
        if (request.max_length or 0) > self.tensorizer.max_length:
            raise InvalidRequestError(
                f"over the model's limit of {self.tensorizer.max_length} tokens", field="max_length"
            )

    def encode(
        self, item: Question, request: AnswerRequest, budget: RequestBudget
    ) -> Encoded[Answered]:
        for field in ("question", "context"):
            if getattr(item, field).isspace():
                raise InvalidRequestError(f"the {field} is empty")
        tensorizer = self.tensorizer
        room = tensorizer.room(2, request.max_length or min(DEFAULT_WINDOW, tensorizer.max_length))
        context = budget.read(tensorizer, item.context)
        whole_question = tensorizer.tokenize(item.question, room)
        # Beside a long context, a long question is cut to half of the window.
        question = whole_question[: max(room // 2, room - len(context))]
        question = question[: request.max_question_length]
        truncated = len(question) < len(whole_question)
        size = max(1, room - len(question))
        spans = list(windows.sliding(len(context), size, min(request.stride, size // 2)))
        rows = budget.take(tensorizer.join(question, context[span]) for span in spans)

        def decode(outputs: Sequence[Logits]) -> Answered:
            ranking = SpanRanking(rows, spans, outputs)
            answers = _best_answers(ranking, item.context, context, request, budget.limits)
            result = Answered(answers=answers, truncated=truncated)
            if request.allow_no_answer:
                result["no_answer_confidence"] = ranking.no_answer_confidence
            return result

        def margin(outputs: Sequence[Logits]) -> float:
            return SpanRanking(rows, spans, outputs).lead(
                request.max_answer_length,
                _extents(item.context, context, request),
                allow_no_answer=request.allow_no_answer,
            )

        return Encoded(rows, decode, margin)


def _extents(text: str, tokens: Tokens, request: AnswerRequest) -> Extent:
    settle = whole_words if request.whole_words else without_spaces

    @cache
    def extent(token: int) -> tuple[int, int]:
        return settle(text, *tokens.offsets[token].tolist())

    return extent


def _best_answers(
    ranking: SpanRanking, text: str, tokens: Tokens, request: AnswerRequest, limits: RequestLimits
) -> list[Answer]:
    best = ranking.best(request.top_k, request.max_answer_length, _extents(text, tokens, request))
    if request.allow_no_answer and best and best[0][1] < ranking.no_answer_confidence:
        return []
    # Answers overlap, so together they can be far larger than the context. Escapes add to that.
    limits.check_reply(sum(end - start for (start, end), _ in best))
    for size in accumulate(len(to_json(text[start:end])) for (start, end), _ in best):
        limits.check_reply(size)
    return [
        Answer(text=text[start:end], start=start, end=end, confidence=confidence)
        for (start, end), confidence in best
    ]
