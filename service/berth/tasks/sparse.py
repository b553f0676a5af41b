"""Sparse embeddings, such as SPLADE's: weights for some of the vocabulary's terms."""

from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from typing_extensions import TypedDict

from berth.tasks import heads
from berth.tasks.base import Count, Texts, Truncated, with_example
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, best_first
from berth.tasks.prepared import Encoded
from berth.tasks.vectors import TextOrTokens, VectorRequest, VectorTask

_JSON_BYTES_PER_TERM = 26


class SparseRequest(VectorRequest):
    model_config = with_example(inputs=["A warm, funny film."], top_k=20)

    inputs: Texts
    top_k: Count | None = Field(
        None, description="Keep only this many terms, by weight. Default: as the model does."
    )


class SparseEmbedded(TypedDict):
    indices: Annotated[list[int], Field(description="Token ids, in rising order.")]
    values: Annotated[list[float], Field(description="Their weights, all above 0.")]
    truncated: Truncated


class SparseVector(TypedDict):
    """The internal form of `SparseEmbedded`, until a transport serializes it."""

    indices: NDArray[np.intp]
    values: Logits
    truncated: bool


class SparseEmbedding(VectorTask[SparseRequest, SparseVector]):
    name = "sparse_embedding"
    head = heads.SPLADE
    route = "sparse"
    summary = "Embed texts as sparse vectors"
    request_type = SparseRequest
    result_type = SparseEmbedded

    def encode(
        self, item: TextOrTokens, request: SparseRequest, budget: RequestBudget
    ) -> Encoded[SparseVector]:
        reading = self.read(item, request, budget, "max")
        truncated = reading.truncated
        top_k = request.top_k or (self.manifest.vectors and self.manifest.vectors.top_k)

        def decode(outputs: Sequence[Logits]) -> SparseVector:
            weights = reduce(np.maximum, outputs)
            indices = np.flatnonzero(weights)
            if top_k:
                indices = np.sort(indices[best_first(weights[indices], top_k)])
            return SparseVector(indices=indices, values=weights[indices], truncated=truncated)

        return Encoded(reading.rows, decode, merge=np.maximum)

    def reply_bytes(self, result: SparseVector) -> int:
        return _JSON_BYTES_PER_TERM * len(result["indices"])

    def plain(self, result: SparseVector) -> SparseEmbedded:
        indices, values = result["indices"].tolist(), result["values"].tolist()
        return SparseEmbedded(indices=indices, values=values, truncated=result["truncated"])


def sparse_cosine(first: Any, second: Any) -> float:
    """The cosine similarity of two sparse results, which may hold arrays or lists."""
    _, ours, theirs = np.intersect1d(first["indices"], second["indices"], return_indices=True)
    a, b = (np.array(result["values"], np.float64) for result in (first, second))
    return float(a[ours] @ b[theirs] / (np.linalg.norm(a) * np.linalg.norm(b) or 1))
