"""Cohere's rerank API, in both of its versions."""

from functools import partial
from typing import Annotated, Any, Literal, NotRequired

import orjson
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from berth.errors import BerthError, InvalidRequestError, clip
from berth.protocols.bodies import must_be
from berth.protocols.compat.calls import CompatCall, CompatRequest, handler
from berth.protocols.http import Endpoint, ErrorDetail, ErrorFormat, Purpose
from berth.tasks.base import NOT_EMPTY, Count, Text, validate, with_example
from berth.tasks.logits import Logits
from berth.tasks.rerank import Rerank

_NAMES = {
    "model": "model",
    "query": "query",
    "documents": "inputs",
    "max_tokens_per_doc": "max_document_tokens",
    "max_chunks_per_doc": "max_document_windows",
}


class CohereSpans(BaseModel):
    mode: Literal["disabled"]


class CohereRequest(CompatRequest):
    model_config = with_example(query="When is high tide?", documents=["At noon.", "It rains."])

    query: Text
    documents: Annotated[
        list[Annotated[str | dict[str, Any], must_be("a text or an object")]], NOT_EMPTY
    ]
    model: Text | None = None
    top_n: Count | None = None
    return_documents: bool | None = None
    rank_fields: list[Text] | None = Field(None, max_length=64, fail_fast=True)
    max_tokens_per_doc: Count | None = None
    max_chunks_per_doc: Count | None = None
    relevant_spans: CohereSpans | None = Field(None, description="Only `disabled` is supported.")
    top_k: Count | None = Field(None, description="Other rerankers' name for `top_n`.")
    raw_scores: bool | None = Field(
        None, description="Return logits, without the sigmoid. MaxSim scores are always raw."
    )
    normalize: bool | None = Field(None, description="If false, the same as `raw_scores`.")


# The adapter applies these itself, so the engine must not see them.
_APPLIED_HERE = CohereRequest.model_fields.keys() - _NAMES.keys()


class CohereRank(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class CohereReply(TypedDict):
    id: str
    results: list[CohereRank]
    meta: dict[str, Any]


class CohereError(TypedDict):
    message: str
    code: str
    detail: ErrorDetail


class _Errors(ErrorFormat):
    body_type = CohereError

    def body(self, error: BerthError) -> CohereError:
        return CohereError(message=str(error), code=error.code, detail=str(error))


class RawRerank(Rerank):
    """Reranking whose scores are the model's logits."""

    def activation(self, logits: Logits) -> Logits:
        return logits


async def _rerank(defaults: dict[str, int], call: CompatCall) -> CohereReply:
    request = validate(CohereRequest, call.body)
    keys = list(dict.fromkeys(request.rank_fields or ["text"]))
    texts = [
        _text(index, document, keys) if isinstance(document, dict) else document
        for index, document in enumerate(request.documents)
    ]
    task = RawRerank if request.raw_scores or request.normalize is False else Rerank
    given = {name: value for name, value in call.body.items() if name not in _APPLIED_HERE}
    echoes = _echoes(request.documents, texts) if request.return_documents else []
    call.defaults = defaults
    reply = await call.ask(task, given | {"documents": texts}, _NAMES)
    scores = [result["score"] for result in reply["results"]]
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
    best = best[: request.top_n][: request.top_k]
    results = [CohereRank(index=index, relevance_score=scores[index]) for index in best]
    for result in results if echoes else ():
        result["document"] = echoes[result["index"]]
    meta = {"tokens": {"input_tokens": reply["usage"]["tokens"]}}
    return CohereReply(id=call.trace.request_id, results=results, meta=meta)


def _text(index: int, document: dict[str, Any], keys: list[str]) -> str:
    for key in keys:
        if not isinstance(document.get(key), str):
            raise InvalidRequestError(
                f"has no string {clip(key)!r}. Name its fields in rank_fields.",
                field="documents",
                index=index,
            )
    return "\n".join(document[key] for key in keys)


def _echoes(documents: list[Any], texts: list[str]) -> list[Any]:
    """Serializes each document for the reply. Doing so early validates the unread fields."""
    echoes = []
    for index, (document, text) in enumerate(zip(documents, texts, strict=True)):
        fields = {"text": text} | (document if isinstance(document, dict) else {})
        try:
            echoes.append(orjson.Fragment(orjson.dumps(fields)))
        except orjson.JSONEncodeError as error:  # Bad Unicode, or an integer of over 64 bits.
            raise InvalidRequestError(
                f"cannot be sent back: {error}", field="documents", index=index
            ) from None
    return echoes


# Each version's defaults are the bounds that Cohere documents for it.
ENDPOINTS = [
    Endpoint(
        "POST",
        path,
        handler(partial(_rerank, defaults)),
        "Rank documents",
        CohereRequest,
        CohereReply,
        purpose=Purpose.INFERENCE,
        tag="Cohere",
        errors=_Errors(),
    )
    for path, defaults in {
        "/v1/rerank": {"max_document_windows": 10},
        "/v2/rerank": {"max_document_tokens": 4096},
    }.items()
]
