"""Hugging Face's inference API. A request does not name its task, so the model decides it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from berth.engine.model import LoadedModel
from berth.errors import LimitExceededError, WrongTaskError
from berth.protocols.bodies import must_be
from berth.protocols.compat.calls import CompatCall, CompatRequest, handler, with_parameters
from berth.protocols.http import Endpoint, Purpose
from berth.repository.manifest import Vectors
from berth.tasks import AnyTask
from berth.tasks.base import NOT_EMPTY, Count, Text, one_or_many, validate, with_example
from berth.tasks.classification import Classification, ClassifyRequest
from berth.tasks.decisions import Classified
from berth.tasks.embedding import Embedding, unit
from berth.tasks.entities import Entities
from berth.tasks.fill_mask import Filled, FillMask
from berth.tasks.logits import Logits, sigmoid, softmax
from berth.tasks.question_answering import Answered, QuestionAnswering
from berth.tasks.regression import Regression
from berth.tasks.zero_shot import ZeroShot

# Each candidate for a mask comes with a copy of the whole text.
_MOST_SEQUENCE_CHARACTERS = 8_000_000

_FUNCTIONS: dict[str, Callable[[Logits], Logits]] = {
    "sigmoid": sigmoid,
    "softmax": softmax,
    "none": lambda logits: logits,
}
_SIMILARITIES: dict[str, Callable[[Logits, Logits], Any]] = {
    "cosine": lambda source, others: unit(others) @ unit(source),
    "dot": lambda source, others: others @ source,
    "euclidean": lambda source, others: -np.linalg.norm(others - source, axis=1),
    "manhattan": lambda source, others: -np.abs(others - source).sum(axis=1),
}


_Input = Annotated[
    str | dict[str, Any],
    must_be('a text, or an object such as {"text", "text_pair"} or {"question", "context"}'),
]
_Words = Annotated[str | list[str], must_be("a text or a list of texts")]


class HuggingFaceParameters(CompatRequest):
    """Each parameter applies only to some tasks. They may also be given beside `inputs`."""

    top_k: Count | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None
    raw_scores: bool | None = None
    candidate_labels: _Words | None = Field(
        None, description="Labels for zero-shot classification with an NLI model."
    )
    hypothesis_template: Text | None = None
    multi_label: bool | None = None
    aggregation_strategy: Text | None = None
    ignore_labels: list[Text] | None = Field(None, fail_fast=True)
    stride: int | None = None
    window: int | None = None
    align_to_words: bool | None = None
    doc_stride: int | None = None
    handle_impossible_answer: bool | None = None
    max_answer_len: int | None = None
    max_question_len: int | None = None
    max_seq_len: int | None = None
    targets: _Words | None = None
    normalize: bool | None = None
    prompt_name: Text | None = None
    dimensions: Count | None = None
    encoding_format: Literal["float"] | None = None


class HuggingFaceRequest(HuggingFaceParameters):
    model_config = with_example(inputs="A warm, funny film.")

    inputs: Annotated[list[_Input], NOT_EMPTY, one_or_many(_Input)] = Field(
        description="An object has `text` and `text_pair`, `question` and `context`, "
        "or `source_sentence` and `sentences`."
    )
    parameters: HuggingFaceParameters | None = None


ReplyOfTask = list[Any] | dict[str, Any]
"""A reply whose shape follows from the model's task."""


class _Sentences(BaseModel):
    source_sentence: Text
    sentences: list[Text] = Field(min_length=1, fail_fast=True)


class _ScoredRequest(ClassifyRequest):
    function_to_apply: Literal["sigmoid", "softmax", "none"]


class ScoredClassification(Classification):
    """Classification with the client's choice of activation, so scores may be raw logits."""

    request_type = _ScoredRequest  # type: ignore[assignment]
    reports_confidences = False

    def activation(self, request: Any) -> Callable[[Logits], Logits]:
        return _FUNCTIONS[request.function_to_apply]


@dataclass(frozen=True)
class _Query:
    """A call whose request has been validated, and whose model has been chosen."""

    call: CompatCall
    model: LoadedModel
    request: HuggingFaceRequest
    given: dict[str, Any]
    """The inputs and the parameters as they were sent, side by side, for the engine."""

    async def results(self, task: type[AnyTask], **renamed: str) -> list[Any]:
        names = {"model": "model", "inputs": "inputs"} | renamed
        return (await self.call.ask(task, self.given, names))["results"]

    def as_asked(self, replies: list[Any]) -> Any:
        """The replies as a list if the inputs were a list, and otherwise the only one."""
        return replies if isinstance(self.given["inputs"], list) else replies[0]


async def infer(call: CompatCall) -> object:
    given = with_parameters(call.body)
    request = validate(HuggingFaceRequest, given)
    model = await call.use(name := call.path_params["name"])
    query = _Query(call, model, request, given | {"model": name})
    if request.candidate_labels is not None:
        return await _zero_shot(query)
    if not (answer := _TASKS.get(model.manifest.task)):
        raise WrongTaskError(f"this API has no {model.task.name}. Use /v1/{model.task.route}.")
    return await answer(query)


async def _classify(query: _Query) -> object:
    query.given["function_to_apply"] = function = _take_function(query)
    return list(
        map(_scores, await query.results(ScoredClassification if function else Classification))
    )


async def _regress(query: _Query) -> object:
    function = _FUNCTIONS[_take_function(query) or "none"]
    query.given.update(top_k=None, topk=None)  # There is one label.
    return [
        [{"label": "LABEL_0", "score": function(np.array([result["score"]])).item()}]
        for result in await query.results(Regression)
    ]


def _take_function(query: _Query) -> str | None:
    """The activation that the request asks for. It is removed from what the engine is given."""
    request = query.request
    query.given.pop("function_to_apply", None)
    if request.raw_scores and request.function_to_apply in (None, "none"):
        del query.given["raw_scores"]
        return "none"
    return request.function_to_apply


async def _zero_shot(query: _Query) -> object:
    if isinstance(labels := query.request.candidate_labels, str):
        query.given["candidate_labels"] = [label.strip() for label in labels.split(",")]
    results = await query.results(
        ZeroShot, candidate_labels="labels", hypothesis_template="template"
    )
    return query.as_asked(list(map(_scores, results)))


def _scores(result: Classified) -> object:
    return [{"label": score["label"], "score": score["confidence"]} for score in result["scores"]]


async def _entities(query: _Query) -> object:
    results = await query.results(Entities, aggregation_strategy="aggregation")
    key = "entity" if query.call.request.get("aggregation") == "none" else "entity_group"
    return query.as_asked(
        [
            [{key: e["label"], "word": e["text"], **_score_and_offsets(e)} for e in r["entities"]]
            for r in results
        ]
    )


async def _answers(query: _Query) -> object:
    results = await query.results(
        QuestionAnswering,
        align_to_words="whole_words",
        doc_stride="stride",
        handle_impossible_answer="allow_no_answer",
        max_answer_len="max_answer_length",
        max_question_len="max_question_length",
        max_seq_len="max_length",
    )
    top_k = int(query.call.request.get("top_k", 1))

    def reply(result: Answered) -> object:
        found = [
            {"answer": answer["text"], **_score_and_offsets(answer)} for answer in result["answers"]
        ]
        if "no_answer_confidence" in result or not found:
            score = result.get("no_answer_confidence", 0.0)
            found.append({"answer": "", "score": score, "start": 0, "end": 0})
        found.sort(key=lambda answer: answer["score"], reverse=True)
        return found[0] if top_k == 1 else found[:top_k]

    return query.as_asked(list(map(reply, results)))


def _score_and_offsets(found: Any) -> dict[str, Any]:
    return {"score": found["confidence"], "start": found["start"], "end": found["end"]}


async def _masks(query: _Query) -> object:
    if isinstance(targets := query.request.targets, str):
        query.given["targets"] = [targets]
    results: list[Filled] = await query.results(FillMask)
    pairs: list[tuple[Any, Filled]] = list(zip(query.request.inputs, results, strict=True))
    copied = sum(len(text) * len(m["candidates"]) for text, r in pairs for m in r["masks"])
    if copied > _MOST_SEQUENCE_CHARACTERS:
        raise LimitExceededError(
            f"the reply's sequences would be over the limit of {_MOST_SEQUENCE_CHARACTERS} "
            "characters. Lower top_k, or use /v1/fill-mask."
        )
    query.call.engine.settings.limits.check_reply(copied)
    task: Any = query.model.task

    def reply(text: str, result: Filled) -> object:
        per_mask = [
            [
                {
                    "sequence": text[: mask["start"]]
                    + task.as_text(c["token"])
                    + text[mask["end"] :],
                    "score": c["confidence"],
                    "token": c["token_id"],
                    "token_str": c["token"],
                }
                for c in mask["candidates"]
            ]
            for mask in result["masks"]
        ]
        return per_mask[0] if len(per_mask) == 1 else per_mask

    return query.as_asked([reply(*pair) for pair in pairs])


async def _features(query: _Query) -> object:
    given = query.given
    own = query.model.manifest.vectors or Vectors()
    if given.get("normalize") is False and own.normalized:
        del given["normalize"]  # Haystack sends it by default, to mean "add no step".
    if compare := isinstance(given["inputs"], dict):
        asked = validate(_Sentences, given["inputs"])
        given["inputs"] = [asked.source_sentence, *asked.sentences]
    results = await query.results(Embedding)
    vectors = [result["embedding"] for result in results]
    if not compare:
        return query.as_asked(vectors)
    similarity = _SIMILARITIES[own.similarity]
    return similarity(np.array(vectors[0], float), np.array(vectors[1:], float)).tolist()


_TASKS: dict[str, Callable[[_Query], Awaitable[object]]] = {
    Classification.name: _classify,
    Regression.name: _regress,
    Entities.name: _entities,
    QuestionAnswering.name: _answers,
    FillMask.name: _masks,
    Embedding.name: _features,
}


ENDPOINT = Endpoint(
    "POST",
    "/models/{name:path}",
    handler(infer),
    "Run the model's own task",
    HuggingFaceRequest,
    ReplyOfTask,
    purpose=Purpose.INFERENCE,
    tag="Hugging Face",
)
