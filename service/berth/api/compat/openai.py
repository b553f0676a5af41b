"""OpenAI's embeddings."""

import base64
from typing import Literal

import numpy as np
from pydantic import BaseModel

from berth.api.bodies import read_fields
from berth.api.compat.calls import CompatCall
from berth.errors import InvalidRequestError
from berth.tasks.base import Logits
from berth.tasks.embedding import Embedding

_NAMES = {"model": "model", "input": "inputs"}


class _Fields(BaseModel):
    encoding_format: Literal["float", "base64"] | None = None


async def embed(call: CompatCall) -> object:
    packed = read_fields(_Fields, call.body).encoding_format == "base64"
    inputs = call.body.get("input")
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], int | list):
        raise InvalidRequestError(
            "token arrays are refused, since their ids are not this model's. Send text.",
            field="input",
        )
    reply = await call.ask(Embedding, call.body, _NAMES)
    vectors = (result["embedding"] for result in reply["results"])
    tokens = reply["usage"]["tokens"]
    return {
        "object": "list",
        "model": reply["model"],
        "data": (  # Made as it is written.
            {"object": "embedding", "index": index, "embedding": _pack(v) if packed else v}
            for index, v in enumerate(vectors)
        ),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _pack(vector: Logits) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
