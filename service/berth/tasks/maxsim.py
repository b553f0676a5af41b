"""How well each document answers one query, by a multi-vector model's MaxSim."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from berth.errors import LimitExceededError
from berth.repository.manifest import Manifest
from berth.tasks.base import Task
from berth.tasks.late_interaction import SideReader, best_matches
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.prepared import Encoded
from berth.tasks.regression import Scored, scored
from berth.tasks.rerank import Rerank, RerankRequest
from berth.tasks.windowing import LongTextRequest, Reading
from berth.tokenization.tensorizer import Tensorizer


class MaxSim(Task[str, RerankRequest, Scored]):
    """`Rerank` on a multi-vector model. The query runs once, for all the request's documents."""

    name = Rerank.name
    runs_on = MultiVectorEmbedding.name
    chosen_by = Rerank.chosen_by
    request_type = RerankRequest
    result_type = Scored

    def __init__(self, manifest: Manifest, tensorizer: Tensorizer) -> None:
        super().__init__(manifest, tensorizer)
        self._queries = SideReader(manifest, "query")
        self._documents = SideReader(manifest, "document")
        self._is_mean = bool(manifest.vectors and manifest.vectors.similarity == "meanmaxsim")

    def check_options(self, request: RerankRequest, budget: RequestBudget) -> None:
        request.check_windows(self.tensorizer, budget)

    def characters(self, item: str, request: RerankRequest) -> int:
        # The query is tokenized once, so each document counts a share of its cost.
        return super().characters(item, request) + ceil(len(request.query) / len(request.inputs))

    def texts(self, item: str, request: RerankRequest) -> list[str]:
        return [self._documents.prompt, self._documents.prompt + item]

    def reads_offsets(self, request: RerankRequest) -> bool:
        return request.always_splits

    def encode(self, item: str, request: RerankRequest, budget: RequestBudget) -> Encoded[Scored]:
        query = self._read_query(request, budget)
        reading = self._documents.read(
            self.tensorizer,
            item,
            request,
            budget,
            most_tokens=request.max_document_tokens,
            most_windows=request.max_document_windows,
        )
        self._documents.refuse_if_cut(reading, request)

        def decode(outputs: Sequence[Logits]) -> Scored:
            count = len(query.rows)
            asked = np.concatenate(self._queries.vectors(query.rows, outputs[:count]))
            windows = self._documents.vectors(reading.rows, outputs[count:])
            sums = np.array([[best_matches(asked, window).sum()] for window in windows])
            result = reading.result(sums / max(len(asked), 1) if self._is_mean else sums, scored)
            result["truncated"] |= query.truncated
            return result

        return Encoded(reading.rows, decode, shared=query.rows)

    def _read_query(self, request: RerankRequest, budget: RequestBudget) -> Reading:
        if not request.query_readings:
            # The options that shape windows are for the documents.
            how = LongTextRequest.model_construct(
                inputs=[], overflow=request.overflow, truncation_side=request.truncation_side
            )
            reading = self._queries.read(self.tensorizer, request.query, how, budget)
            if reading.truncated and request.overflow == "error":
                raise LimitExceededError(
                    f"the query is longer than the model's limit of {self.tensorizer.max_length} "
                    "tokens. Shorten it, or allow truncation."
                )
            request.query_readings.append(reading)
        return request.query_readings[0]
