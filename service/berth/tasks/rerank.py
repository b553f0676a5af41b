"""How well each document answers one query, by a one-output cross-encoder."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from pydantic import Field

from berth.tasks.base import Count, Encoded, Logits, Request, RequestBudget, Task, Texts, sigmoid
from berth.tasks.regression import Scored, are_close
from berth.text.tokenizer import Tokens


class RerankRequest(Request):
    inputs: Texts
    query: str = Field(min_length=1, description="Score the texts against this.")
    max_document_tokens: Count | None = Field(None, description="Tokens to keep of each text.")

    @cached_property
    def query_tokens(self) -> list[Tokens]:
        """Filled by the first document, for all of them."""
        return []


class Rerank(Task[str, RerankRequest, Scored]):
    """Over HTTP it has only Cohere's shape."""

    name = "rerank"
    runs_on = "regression"
    chosen_by = "query"
    request_type = RerankRequest
    result_type = Scored
    columns: ClassVar = {"score": float}

    def activation(self, logits: Logits) -> Logits:
        return sigmoid(logits)

    def same_answer(self, ours: Scored, theirs: Scored) -> bool:
        return are_close(ours, theirs)

    def characters(self, item: str, request: RerankRequest) -> int:
        return super().characters(item, request) + len(request.query)

    def texts(self, item: str, request: RerankRequest) -> list[str]:
        return [item]

    def reads_offsets(self, request: RerankRequest) -> bool:
        return False

    def encode(self, item: str, request: RerankRequest, budget: RequestBudget) -> Encoded[Scored]:
        tensorizer = self.tensorizer
        if not request.query_tokens:
            request.query_tokens.append(tensorizer.tokenize_side(tensorizer.prompt + request.query))
        document = tensorizer.tokenize_side(item)
        kept = tensorizer.cut(document, request.max_document_tokens)
        row = tensorizer.fit(*request.query_tokens, kept)
        truncated = row.truncated or len(kept) < len(document)

        def decode(outputs: Sequence[Logits]) -> Scored:
            return Scored(score=self.activation(outputs[0]).item(), truncated=truncated)

        return Encoded(budget.take([row]), decode)
