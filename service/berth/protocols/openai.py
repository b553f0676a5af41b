"""OpenAI's embeddings API."""

import base64
import re
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator
from typing_extensions import TypedDict

from berth.engine.engine import Reply
from berth.errors import BerthError, InvalidRequestError, LimitExceededError, moved
from berth.protocols.compat.calls import CompatCall, CompatRequest, handler
from berth.protocols.http import Endpoint, ErrorDetail, ErrorFormat, HttpRequest, Purpose
from berth.tasks.base import Count, Text, Texts, validate, with_example
from berth.tasks.embedding import Embedding
from berth.tasks.limits import RequestLimits
from berth.tasks.logits import Logits

_NAMES = {"model": "model", "input": "inputs"}
_MOST_INPUTS = 2048
_TOKEN_ARRAYS = re.compile(rb'"input"\s*:\s*\[\s*[\[0-9]')


class OpenAiRequest(CompatRequest):
    model_config = with_example(input=["A warm, funny film."])

    input: Texts
    model: Text | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    input_type: Text | None = Field(
        None, description="`query` or `document`. An extension to OpenAI's API."
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_token_arrays(cls, body: dict[str, Any]) -> dict[str, Any]:
        inputs = body.get("input")
        if isinstance(inputs, list) and inputs and isinstance(inputs[0], int | list):
            raise _token_arrays()
        return body


class OpenAiEmbedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class OpenAiUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class OpenAiReply(TypedDict):
    object: Literal["list"]
    model: str
    data: list[OpenAiEmbedding]
    usage: OpenAiUsage


class OpenAiCause(TypedDict):
    message: str
    type: str
    code: str


class OpenAiError(TypedDict):
    error: OpenAiCause
    detail: ErrorDetail


class _Errors(ErrorFormat):
    body_type = OpenAiError

    def body(self, error: BerthError) -> OpenAiError:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        cause = OpenAiCause(message=str(error), type=kind, code=error.code)
        return OpenAiError(error=cause, detail=str(error))


def parse(request: HttpRequest) -> object:
    """Parse the body. If token arrays exceed the limit on JSON values, blame the token arrays."""
    try:
        return request.json()
    except LimitExceededError:
        if _TOKEN_ARRAYS.search(request.body):
            raise _token_arrays() from None
        raise


async def _embed(call: CompatCall) -> object:
    return await embed(call, validate(OpenAiRequest, call.body))


async def embed(call: CompatCall, request: OpenAiRequest) -> dict[str, Any]:
    packed = request.encoding_format == "base64"
    replies = await _ask(call, request.input)
    vectors = (result["embedding"] for reply in replies for result in reply["results"])
    return {
        "object": "list",
        "model": replies[0]["model"],
        "data": (  # A generator, consumed while the reply is serialized.
            {"object": "embedding", "index": index, "embedding": _pack(v) if packed else v}
            for index, v in enumerate(vectors)
        ),
        "usage": {"prompt_tokens": call.tokens, "total_tokens": call.tokens},
    }


async def _ask(call: CompatCall, inputs: list[str]) -> list[Reply[Any]]:
    """Embed the inputs, in two requests if they exceed the default `--max-inputs`.

    Clients send batches of OpenAI's maximum size, which is twice that default. If the operator
    changed `--max-inputs`, that limit is enforced instead.
    """
    limit = call.engine.settings.limits.max_inputs
    if len(inputs) <= limit or limit != RequestLimits.max_inputs:
        return [await call.ask(Embedding, call.body, _NAMES)]
    if len(inputs) > _MOST_INPUTS:
        raise LimitExceededError(
            f"{len(inputs)} is over the limit of {_MOST_INPUTS} (OpenAI's; see --max-inputs)",
            field="input",
        )
    replies = []
    for first in range(0, len(inputs), limit):
        part = call.body | {"input": inputs[first : first + limit]}
        try:
            replies.append(await call.ask(Embedding, part, _NAMES))
        except InvalidRequestError as error:
            index = None if error.index is None else first + error.index
            raise moved(error, error.field, index) from None
    return replies


def _token_arrays() -> InvalidRequestError:
    return InvalidRequestError(
        "token arrays are refused, since their ids are not this model's. Send text: "
        "in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
        field="input",
    )


def _pack(vector: Logits) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()


ENDPOINT = Endpoint(
    "POST",
    "/v1/embeddings",
    handler(_embed, parse),
    "Embed texts",
    OpenAiRequest,
    OpenAiReply,
    purpose=Purpose.INFERENCE,
    tag="OpenAI",
    errors=_Errors(),
)
