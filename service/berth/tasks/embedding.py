"""Dense embeddings: one vector for each text."""

from dataclasses import replace
from typing import Annotated, Any, NotRequired

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.errors import InvalidRequestError
from berth.repository.manifest import Manifest, Vectors
from berth.repository.prompts import chosen_route
from berth.tasks import heads
from berth.tasks.base import Count, PackedTask, Texts, Truncated, with_example
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded, Prepared
from berth.tasks.vectors import TextOrTokens, VectorRequest, VectorTask
from berth.tasks.windowing import (
    AGGREGATE_MEANING,
    WINDOWS_MEANING,
    Aggregate,
    Span,
    WindowedRequest,
)
from berth.tokenization.batch import TokenBatch
from berth.tokenization.tensorizer import SPECIAL, Tensorizer, pack

_JSON_BYTES_PER_VALUE = 12


class EmbedRequest(WindowedRequest, VectorRequest):
    model_config = with_example(inputs=["A warm, funny film."])

    inputs: Texts
    aggregate: Aggregate = Field("mean", description=AGGREGATE_MEANING)
    normalize: bool | None = Field(
        None, description="Normalize each vector to length 1. Default: as the model does."
    )
    dimensions: Count | None = Field(
        None,
        description="Keep only this many of each vector's first values, for Matryoshka models.",
    )


class _Embedding(TypedDict):
    embedding: list[float]
    truncated: Truncated


class EmbeddedWindow(Span, _Embedding):
    pass


class Embedded(_Embedding):
    windows: NotRequired[Annotated[list[EmbeddedWindow], WINDOWS_MEANING]]


class Vector(TypedDict):
    """The internal form of `Embedded`, which holds arrays until a transport serializes it."""

    embedding: Logits
    truncated: bool
    windows: NotRequired[list["Vector"]]


class Embedding(VectorTask[EmbedRequest, Vector], PackedTask[TextOrTokens, EmbedRequest, Vector]):
    name = "embedding"
    head = heads.POOLING
    route = "embed"
    summary = "Embed texts"
    request_type = EmbedRequest
    result_type = Embedded

    def __init__(self, manifest: Manifest, tensorizer: Tensorizer) -> None:
        super().__init__(manifest, tensorizer)
        self._vectors = manifest.vectors or Vectors()

    @property
    def _size(self) -> int:
        return int(self.manifest.outputs[0].shape[1]) // self._vectors.route_count

    def check_options(self, request: EmbedRequest, budget: RequestBudget) -> None:
        super().check_options(request, budget)
        if chosen_route(self._vectors, vars(request)) is None:
            known = ", ".join(filter(None, self._vectors.routes))
            raise InvalidRequestError(
                f"must name a route of this model's Router: {known}", field="input_type"
            )
        if request.normalize is False and self._vectors.normalized:
            raise InvalidRequestError(
                "cannot be false, as this model always normalizes", field="normalize"
            )
        if (request.dimensions or 0) > self._size:
            raise InvalidRequestError(
                f"over the model's {self._size} dimensions", field="dimensions"
            )

    def whole_texts(self, request: EmbedRequest) -> list[str] | None:
        if request.always_splits or not all(isinstance(item, str) for item in request.inputs):
            return None
        prompt = self.tensorizer.prompt + request.prompt_for(self.manifest)
        return [prompt + text for text in request.inputs]

    def preprocess(self, request: EmbedRequest, budget: RequestBudget) -> Prepared[Vector]:
        prepared = super().preprocess(request, budget)
        if not (prepared.packed and (count := self._unpooled_count(request))):
            return prepared
        batch = _marked(prepared.packed.batch, count)
        return replace(prepared, packed=replace(prepared.packed, batch=batch))

    def _unpooled_count(self, request: EmbedRequest) -> int:
        """How many tokens at the start of each sequence are a prompt that pooling leaves out."""
        if not (self._vectors.skips_prompt and (prompt := request.prompt_for(self.manifest))):
            return 0
        # As sentence-transformers counts: the prompt as a text of its own, less a closing token.
        alone = self.tensorizer.join(self.tensorizer.tokenize(prompt))
        return len(alone) - int(alone.sources[-1] == SPECIAL)

    def postprocess(self, request: EmbedRequest, outputs: Logits) -> list[Vector]:
        vectors = self._shaped(outputs, request, is_merged=False)
        return [{"embedding": vector, "truncated": False} for vector in vectors]

    def result_bytes(self, request: EmbedRequest) -> int:
        return _JSON_BYTES_PER_VALUE * (request.dimensions or self._size)

    def _shaped(self, values: Logits, request: EmbedRequest, *, is_merged: bool) -> Logits:
        """Apply the request's `dimensions` and `normalize` to one vector or many."""
        start = (chosen_route(self._vectors, vars(request)) or 0) * self._size
        own = values[..., start : start + (request.dimensions or self._size)]
        vectors = own.astype(np.float32, copy=False)
        # A normalised vector that is cut short, or merged with others, is no longer of length 1.
        changed = request.dimensions or is_merged
        return (
            unit(vectors)
            if (changed if self._vectors.normalized else request.normalize)
            else vectors
        )

    def encode(
        self, item: TextOrTokens, request: EmbedRequest, budget: RequestBudget
    ) -> Encoded[Vector]:
        reading = self.read(item, request, budget, "mean")
        budget.reserve_reply(self.result_bytes(request) * len(reading.spans))
        if count := self._unpooled_count(request):
            for row in reading.rows:
                row.token_type_ids = _marked(pack([row]), count).types()

        def vector_of(values: Logits, truncated: bool) -> Vector:
            vector = self._shaped(values, request, is_merged=len(reading.rows) > 1)
            return Vector(embedding=vector, truncated=truncated)

        # `np.array` copies: a view would keep its whole batch's output alive.
        return Encoded(reading.rows, lambda outputs: reading.result(np.array(outputs), vector_of))

    def reply_bytes(self, result: Vector) -> int:
        vectors = 1 + len(result.get("windows", ()))
        return _JSON_BYTES_PER_VALUE * len(result["embedding"]) * vectors

    def plain(self, result: Vector) -> Any:
        listed = {**result, "embedding": result["embedding"].tolist()}
        if "windows" in result:
            listed["windows"] = list(map(self.plain, result["windows"]))
        return listed


def _marked(batch: TokenBatch, count: int) -> TokenBatch:
    """Mark each sequence's first `count` tokens to be skipped in pooling, but never its last."""
    lengths = batch.lengths
    ends = batch.cu_seqlens[:-1] + np.minimum(count, lengths - 1)
    marks = np.arange(len(batch.input_ids)) < ends.repeat(lengths)
    return replace(batch, token_type_ids=marks.astype(np.int64))


def unit(vectors: Logits) -> Logits:
    scaled: Logits = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled
