"""A vector for a text."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NotRequired

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.errors import InvalidRequestError
from berth.repository.manifest import Manifest, Vectors
from berth.tasks import heads
from berth.tasks.base import Count, Encoded, Task, Texts, Truncated, with_example
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.prompts import PromptedRequest
from berth.tasks.windowing import (
    WINDOWS_MEANING,
    Reading,
    Span,
    WindowedRequest,
    span_of,
    split,
)
from berth.text.tensorizer import Tensorizer

_MOST_ANCHORS = 512
_JSON_BYTES_PER_VALUE = 20


class EmbedRequest(WindowedRequest, PromptedRequest):
    model_config = with_example(inputs=["A warm, funny film."])

    inputs: Texts
    normalize: bool | None = Field(
        None, description="Scale to length 1. If left out: as the model does."
    )
    dimensions: Count | None = Field(
        None, description="Keep only the first values, for models that were trained for that."
    )


class _Embedding(TypedDict):
    embedding: list[float]
    truncated: Truncated


class EmbeddedWindow(Span, _Embedding):
    pass


class Embedded(_Embedding):
    windows: NotRequired[Annotated[list[EmbeddedWindow], WINDOWS_MEANING]]


class Vector(TypedDict):
    """`Embedded`, until a transport writes it."""

    embedding: Logits
    truncated: bool
    windows: NotRequired[list["Vector"]]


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

    @property
    def _size(self) -> int:
        return int(self.manifest.outputs[0].shape[1])

    def check_options(self, request: EmbedRequest, budget: RequestBudget) -> None:
        request.check_prompt(self.manifest)
        request.check_windows(self.tensorizer)
        if request.normalize is False and self._vectors.normalized:
            raise InvalidRequestError(
                "cannot be false, as this model always normalizes", field="normalize"
            )
        if (request.dimensions or 0) > self._size:
            raise InvalidRequestError(f"over the model's {self._size}", field="dimensions")

    def characters(self, item: str, request: EmbedRequest) -> int:
        return super().characters(item, request) + len(self._prompt(request))

    def texts(self, item: str, request: EmbedRequest) -> list[str]:
        return super().texts(self._prompt(request) + item, request)

    def reads_offsets(self, request: EmbedRequest) -> bool:
        return request.is_windowed

    def encode(self, item: str, request: EmbedRequest, budget: RequestBudget) -> Encoded[Vector]:
        reading = self._read(item, request, budget)
        if windows := len(reading.spans):
            budget.reserve_reply(
                _JSON_BYTES_PER_VALUE * (request.dimensions or self._size) * windows
            )
        # A normalised vector that is cut short, or merged with others, is no longer of length 1.
        changed = request.dimensions or len(reading.rows) > 1
        rescale = changed if self._vectors.normalized else request.normalize

        def vector_of(values: Logits, truncated: bool) -> Vector:
            vector = values[: request.dimensions].astype(np.float32, copy=False)
            return Vector(embedding=unit(vector) if rescale else vector, truncated=truncated)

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

    def _read(self, text: str, request: EmbedRequest, budget: RequestBudget) -> Reading:
        tensorizer, prompt = self.tensorizer.cutting(request.truncation_side), self._prompt(request)
        if request.is_windowed:
            prompt = tensorizer.prompt + prompt
            tokens = budget.read(tensorizer, prompt + text)
            windows = split(
                text, tokens, tensorizer.room(1), request.window, prompt, whole_sentences=True
            )
            rows = budget.take(tensorizer.join(window.tokens) for window in windows)
            return Reading.in_windows(request, rows, map(span_of, windows))
        row = tensorizer.numberize(prompt + text)
        return Reading(budget.take([row]), row.truncated).checked(request, tensorizer)

    def _prompt(self, request: EmbedRequest) -> str:
        return request.prompt_for(self.manifest)


def unit(vectors: Logits) -> Logits:
    scaled: Logits = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled
