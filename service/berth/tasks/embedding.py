"""A vector for a text."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.errors import InvalidRequestError, clip
from berth.repository.manifest import Manifest, Vectors
from berth.tasks import heads
from berth.tasks.base import (
    Count,
    Encoded,
    Logits,
    Request,
    RequestBudget,
    Task,
    Text,
    Texts,
    Truncated,
    with_example,
)
from berth.tasks.sequence import refuse_if_cut
from berth.text.tensorizer import Tensorizer

_MOST_ANCHORS = 512
_JSON_BYTES_PER_VALUE = 20


class EmbedRequest(Request):
    model_config = with_example(inputs=["A warm, funny film."])

    inputs: Texts
    prompt_name: Text | None = Field(
        None, description="One of the model's prompts; its default prompt if left out."
    )
    prompt: Annotated[str, Field(max_length=2000)] | None = Field(
        None, description="Text to put before each input, in place of the model's prompts."
    )
    normalize: bool | None = Field(
        None, description="Scale to length 1. If left out: as the model does."
    )
    dimensions: Count | None = Field(
        None, description="Keep only the first values, for models that were trained for that."
    )
    overflow: Literal["truncate", "error"] = Field(
        "truncate", description="For an input longer than the model reads: cut it, or refuse it."
    )


class Embedded(TypedDict):
    embedding: list[float]
    truncated: Truncated


class Vector(TypedDict):
    """`Embedded`, until a transport writes it."""

    embedding: Logits
    truncated: bool


class Embedding(Task[str, EmbedRequest, Vector]):
    name = "embedding"
    head = heads.POOLING
    route = "embed"
    summary = "Embed texts"
    request_type = EmbedRequest
    result_type = Embedded
    columns: ClassVar = {"embedding": list}
    agreement_on = "order of neighbours"
    min_agreement = 0.97

    def __init__(self, manifest: Manifest, tensorizer: Tensorizer) -> None:
        super().__init__(manifest, tensorizer)
        self._vectors = manifest.vectors or Vectors()

    def check_options(self, request: EmbedRequest, budget: RequestBudget) -> None:
        prompts, size = self._vectors.prompts, int(self.manifest.outputs[0].shape[1])
        if request.prompt_name is not None and request.prompt is not None:
            raise InvalidRequestError("give it or prompt_name, not both", field="prompt")
        if request.prompt_name not in (None, *prompts):
            raise InvalidRequestError(
                f"the model has no prompt {clip(str(request.prompt_name))!r}. "
                f"Prompts: {', '.join(prompts) or 'none'}.",
                field="prompt_name",
            )
        if request.normalize is False and self._vectors.normalized:
            raise InvalidRequestError(
                "cannot be false, as this model always normalizes", field="normalize"
            )
        if (request.dimensions or 0) > size:
            raise InvalidRequestError(f"over the model's {size}", field="dimensions")

    def characters(self, item: str, request: EmbedRequest) -> int:
        return super().characters(item, request) + len(self._prompt(request))

    def texts(self, item: str, request: EmbedRequest) -> list[str]:
        return super().texts(self._prompt(request) + item, request)

    def reads_offsets(self, request: EmbedRequest) -> bool:
        return False

    def encode(self, item: str, request: EmbedRequest, budget: RequestBudget) -> Encoded[Vector]:
        row = self.tensorizer.numberize(self._prompt(request) + item)
        if request.overflow == "error":
            refuse_if_cut(row, self.tensorizer, "Shorten it, or allow truncation.")
        # A normalised vector that is cut short is no longer of length 1.
        rescale = request.dimensions if self._vectors.normalized else request.normalize

        def decode(outputs: Sequence[Logits]) -> Vector:
            vector = outputs[0][: request.dimensions]
            # A view would keep its whole batch's output alive.
            vector = unit(vector) if rescale else vector.copy()
            return Vector(embedding=vector, truncated=row.truncated)

        return Encoded(budget.take([row]), decode)

    def reply_bytes(self, result: Vector) -> int:
        return _JSON_BYTES_PER_VALUE * len(result["embedding"])

    def plain(self, result: Vector) -> Embedded:
        return Embedded(embedding=result["embedding"].tolist(), truncated=result["truncated"])

    def agreement(self, expected: Sequence[Vector], actual: Sequence[Vector]) -> float:
        """How often both say the same of which of two texts is nearer to a third."""

        def nearer(results: Sequence[Vector]) -> Logits:
            vectors = unit(np.array([result["embedding"] for result in results], np.float64))
            signs: Logits = np.sign(np.diff(vectors[:_MOST_ANCHORS] @ vectors.T))
            return signs

        return float(np.mean(nearer(expected) == nearer(actual)))

    def same_answer(self, ours: Vector, theirs: Vector) -> bool:
        """Near enough to share an index."""
        first, second = (unit(np.array(r["embedding"], np.float64)) for r in (ours, theirs))
        return first.shape == second.shape and bool(first @ second >= 0.99)

    def _prompt(self, request: EmbedRequest) -> str:
        if request.prompt is not None:
            return request.prompt
        return self._vectors.prompts.get(request.prompt_name or self._vectors.default_prompt, "")


def unit(vectors: Logits) -> Logits:
    scaled: Logits = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled
