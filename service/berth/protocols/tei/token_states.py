"""The task behind `/embed_all`: the encoder's last state for each token."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import InstanceOf

from berth.tasks.base import NOT_EMPTY, Text
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.multi_vector import MultiVectorEmbedding, TokenVectors
from berth.tasks.prepared import Encoded
from berth.tasks.vectors import TextOrTokens, VectorRequest, VectorTask
from berth.tokenization.tokenizer import Tokens

_JSON_BYTES_PER_VALUE = 12

Inputs = Annotated[list[Text | InstanceOf[Tokens]], NOT_EMPTY]
"""TEI's inputs are texts or token ids."""


class _Request(VectorRequest):
    inputs: Inputs
    overflow: Literal["truncate", "error"] = "truncate"


class TokenStates(VectorTask[_Request, TokenVectors]):
    """It runs on a multi-vector model that has no projection, as `berth tei` exports one."""

    name = MultiVectorEmbedding.name
    request_type = _Request

    def encode(
        self, item: TextOrTokens, request: _Request, budget: RequestBudget
    ) -> Encoded[TokenVectors]:
        reading = self.read(item, request, budget, "mean")
        values = len(reading.rows[0]) * int(self.manifest.outputs[0].shape[-1])
        budget.reserve_reply(_JSON_BYTES_PER_VALUE * values)

        def decode(outputs: Sequence[Logits]) -> TokenVectors:
            # `np.array` copies: a view would keep its whole batch's output alive.
            return TokenVectors(embeddings=np.array(outputs[0]), truncated=reading.truncated)

        return Encoded(reading.rows, decode)

    def reply_bytes(self, result: TokenVectors) -> int:
        return _JSON_BYTES_PER_VALUE * int(np.size(result["embeddings"]))
