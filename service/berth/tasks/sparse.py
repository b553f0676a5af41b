"""A weight for some of the vocabulary's terms, as SPLADE gives for a text."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from typing_extensions import TypedDict

from berth.tasks import heads
from berth.tasks.base import Count, Encoded, Task, Texts, Truncated, with_example
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, best_first
from berth.tasks.prompts import PromptedRequest
from berth.tasks.sequence import refuse_if_cut

_JSON_BYTES_PER_TERM = 26
_SAME_COSINE = 0.99


class SparseRequest(PromptedRequest):
    model_config = with_example(inputs=["A warm, funny film."], top_k=20)

    inputs: Texts
    top_k: Count | None = Field(
        None, description="Keep only the heaviest terms. If left out: as the model does."
    )
    overflow: Literal["truncate", "error"] = Field(
        "truncate", description="For an input longer than the model reads: cut it, or refuse it."
    )
    truncation_side: Literal["right", "left"] | None = Field(
        None, description="The end that a cut text loses. If left out: as the model does."
    )


class SparseEmbedded(TypedDict):
    indices: Annotated[list[int], Field(description="Token ids, in rising order.")]
    values: Annotated[list[float], Field(description="Their weights, all above 0.")]
    truncated: Truncated


class SparseVector(TypedDict):
    """`SparseEmbedded`, until a transport writes it."""

    indices: NDArray[np.intp]
    values: Logits
    truncated: bool


class SparseEmbedding(Task[str, SparseRequest, SparseVector]):
    name = "sparse_embedding"
    head = heads.SPLADE
    route = "sparse"
    summary = "Embed texts as sparse vectors"
    request_type = SparseRequest
    result_type = SparseEmbedded
    agreement_on = "vectors"
    min_agreement = 0.97

    def check_options(self, request: SparseRequest, budget: RequestBudget) -> None:
        request.check_prompt(self.manifest)

    def characters(self, item: str, request: SparseRequest) -> int:
        return super().characters(item, request) + len(request.prompt_for(self.manifest))

    def texts(self, item: str, request: SparseRequest) -> list[str]:
        return super().texts(request.prompt_for(self.manifest) + item, request)

    def reads_offsets(self, request: SparseRequest) -> bool:
        return False

    def encode(
        self, item: str, request: SparseRequest, budget: RequestBudget
    ) -> Encoded[SparseVector]:
        tensorizer = self.tensorizer.cutting(request.truncation_side)
        row = tensorizer.numberize(request.prompt_for(self.manifest) + item)
        if request.overflow == "error":
            refuse_if_cut(row, self.tensorizer, "Shorten it, or allow truncation.")
        top_k = request.top_k or (self.manifest.vectors and self.manifest.vectors.top_k)

        def decode(outputs: Sequence[Logits]) -> SparseVector:
            [weights] = outputs
            indices = np.flatnonzero(weights)
            if top_k:
                indices = np.sort(indices[best_first(weights[indices], top_k)])
            return SparseVector(indices=indices, values=weights[indices], truncated=row.truncated)

        return Encoded(budget.take([row]), decode)

    def reply_bytes(self, result: SparseVector) -> int:
        return _JSON_BYTES_PER_TERM * len(result["indices"])

    def plain(self, result: SparseVector) -> SparseEmbedded:
        indices, values = result["indices"].tolist(), result["values"].tolist()
        return SparseEmbedded(indices=indices, values=values, truncated=result["truncated"])

    def agreement(self, expected: Sequence[SparseVector], actual: Sequence[SparseVector]) -> float:
        """Not the order of neighbours: most pairs of texts share next to no term, and tie."""
        return fmean(map(self.same_answer, expected, actual))

    def same_answer(self, ours: SparseVector, theirs: SparseVector) -> bool:
        """Near enough to share an index."""
        both_are_empty = not (len(ours["indices"]) or len(theirs["indices"]))
        return both_are_empty or sparse_cosine(ours, theirs) >= _SAME_COSINE

    def sample_warning(self, results: Sequence[SparseVector]) -> str | None:
        return None if any(len(result["indices"]) for result in results) else "gives no term"


def sparse_cosine(first: Any, second: Any) -> float:
    """Of two results, with arrays or with lists."""
    _, ours, theirs = np.intersect1d(first["indices"], second["indices"], return_indices=True)
    a, b = (np.array(result["values"], np.float64) for result in (first, second))
    return float(a[ours] @ b[theirs] / (np.linalg.norm(a) * np.linalg.norm(b) or 1))
