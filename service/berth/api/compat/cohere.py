"""Cohere's rerank, in both of its versions."""

from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import PydanticSerializationError, to_json

from berth.api.bodies import read_fields
from berth.api.compat.calls import Call
from berth.errors import InvalidRequestError, clip
from berth.tasks.base import Count, Text
from berth.tasks.rerank import Rerank

_NAMES = {
    "model": "model",
    "query": "query",
    "documents": "inputs",
    "max_tokens_per_doc": "max_document_tokens",
}


class _Spans(BaseModel):
    mode: Literal["disabled"]


class _Fields(BaseModel):
    documents: list[Any]
    top_n: Count | None = None
    return_documents: bool | None = None
    rank_fields: list[Text] | None = Field(None, max_length=64, fail_fast=True)
    # Berth reads a document in one piece, and finds no spans.
    max_chunks_per_doc: Literal[1] | None = None
    relevant_spans: _Spans | None = None


async def rerank(call: Call) -> object:
    fields = read_fields(_Fields, call.body)
    keys = list(dict.fromkeys(fields.rank_fields or ["text"]))
    texts = [
        _text(index, document, keys) if isinstance(document, dict) else document
        for index, document in enumerate(fields.documents)
    ]
    if fields.return_documents:
        try:
            to_json(fields.documents)
        except PydanticSerializationError:
            raise InvalidRequestError("documents: one holds half of a surrogate pair") from None
    reply = await call.ask(Rerank, call.body | {"documents": texts}, _NAMES)
    scores = [result["score"] for result in reply["results"]]
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: fields.top_n]
    results = [{"index": index, "relevance_score": scores[index]} for index in best]
    if fields.return_documents:
        for result, index in zip(results, best, strict=True):
            result["document"] = _echo(fields.documents[index], texts[index])
    meta = {"tokens": {"input_tokens": reply["usage"]["tokens"]}}
    return {"id": call.trace.request_id, "results": results, "meta": meta}


def _text(index: int, document: dict[str, Any], keys: list[str]) -> str:
    for key in keys:
        if not isinstance(document.get(key), str):
            raise InvalidRequestError(
                f"documents[{index}]: has no string {clip(key)!r}. Name its fields in rank_fields."
            )
    return "\n".join(document[key] for key in keys)


def _echo(document: object, text: str) -> dict[str, Any]:
    return {"text": text} | (document if isinstance(document, dict) else {})
