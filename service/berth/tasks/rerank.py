"""How well each document answers one query, by a one-output cross-encoder."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pydantic import Field

from berth.errors import LimitExceededError
from berth.repository.manifest import Manifest
from berth.tasks.base import Count, PackedTask, Texts
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits, sigmoid
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.prepared import Encoded
from berth.tasks.regression import Scored, all_scored, scored
from berth.tasks.windowing import (
    AGGREGATE_MEANING,
    WINDOW_MEANING,
    Aggregate,
    Reading,
    WindowedRequest,
    WindowSize,
    span_of,
    split,
)
from berth.tokenization.tensorizer import Tensorizer
from berth.tokenization.tokenizer import TextOrPair, Tokens

# The document gets at least 1/8 of a sequence. With less, a window would be a few words.
_LEAST_DOCUMENT_FRACTION = 8
# A longer query is tokenized once, by `encode`, and not again beside each document.
_MOST_REPEATED_CHARACTERS = 256
# Rerankers are trained on short passages, and miss an answer that lies late in a full row.
_PASSAGE_TOKENS = 64
# Every window repeats the query, so a long query gets longer passages.
_PASSAGE_PER_QUERY_TOKEN = 4


class RerankRequest(WindowedRequest):
    inputs: Texts
    query: str = Field(min_length=1, description="The query to score each text against.")
    max_document_tokens: Count | None = Field(
        None, description="Truncate each text to this many tokens."
    )
    max_document_windows: Count | None = Field(
        None,
        description="Truncate each text to what fills this many full-length sequences, or with "
        "`window`, to this many windows.",
    )
    window: WindowSize | None = Field(
        None,
        description=f"{WINDOW_MEANING} If left out, a text that does not fit is read in windows "
        f"of {_PASSAGE_TOKENS}, or by a multi-vector model in windows of as many as fit.",
    )
    aggregate: Aggregate = Field("max", description=AGGREGATE_MEANING)

    @property
    def is_windowed(self) -> bool:
        return super().is_windowed or (self.max_document_windows or 1) > 1

    @cached_property
    def query_tokens(self) -> list[Tokens]:
        """A cache of the query's tokens, filled when the first document is encoded."""
        return []

    @cached_property
    def query_readings(self) -> list[Reading]:
        """Like `query_tokens`, for a multi-vector model, whose query runs on its own."""
        return []


class Rerank(PackedTask[str, RerankRequest, Scored]):
    """Reranking with a cross-encoder. Over HTTP, it uses Cohere's and TEI's request formats."""

    name = "rerank"
    runs_on = "regression"
    chosen_by = "query"
    request_type = RerankRequest
    result_type = Scored

    @classmethod
    def why_unsupported(cls, manifest: Manifest) -> str | None:
        """A multi-vector model fits too: `task_of_version` gives it `MaxSim`."""
        is_multi_vector = manifest.task == MultiVectorEmbedding.name
        return None if is_multi_vector else super().why_unsupported(manifest)

    def activation(self, logits: Logits) -> Logits:
        return sigmoid(logits)

    def check_options(self, request: RerankRequest, budget: RequestBudget) -> None:
        request.check_windows(self.tensorizer, budget)

    def characters(self, item: str, request: RerankRequest) -> int:
        return super().characters(item, request) + len(request.query)

    def texts(self, item: str, request: RerankRequest) -> list[str]:
        return [item]

    def reads_offsets(self, request: RerankRequest) -> bool:
        return request.always_splits

    def whole_texts(self, request: RerankRequest) -> list[TextOrPair] | None:
        limit = self.tensorizer.max_length
        if request.always_splits or (request.max_document_tokens or limit) < limit:
            return None
        query = self.tensorizer.prompt + request.query
        if len(query) > _MOST_REPEATED_CHARACTERS:
            return None
        return [(query, document) for document in request.inputs]

    def postprocess(self, request: RerankRequest, outputs: Logits) -> list[Scored]:
        return all_scored(self.activation(outputs))

    def encode(self, item: str, request: RerankRequest, budget: RequestBudget) -> Encoded[Scored]:
        tensorizer = self.tensorizer.cutting(request.truncation_side)
        if not request.query_tokens:
            request.query_tokens.append(tensorizer.tokenize_side(tensorizer.prompt + request.query))
        reading = _read(tensorizer, item, request, budget)
        if reading.truncated and request.overflow == "error":
            raise LimitExceededError(
                f"too long to read whole beside the query, in the model's {tensorizer.max_length} "
                "tokens and the request's own limits. Read it in windows, or allow truncation."
            )

        def decode(outputs: Sequence[Logits]) -> Scored:
            return reading.result(self.activation(np.array(outputs)), scored)

        return Encoded(reading.rows, decode)


def _read(
    tensorizer: Tensorizer, text: str, request: RerankRequest, budget: RequestBudget
) -> Reading:
    if not request.always_splits:
        document = tensorizer.tokenize_side(text)
        kept = tensorizer.cut(document, request.max_document_tokens)
        row = tensorizer.fit(*request.query_tokens, kept)
        if not (row.truncated and request.is_windowed):
            return Reading(budget.take([row]), row.truncated or len(kept) < len(document))
    return _in_windows(tensorizer.with_offsets(), text, request, budget)


def _in_windows(
    tensorizer: Tensorizer, text: str, request: RerankRequest, budget: RequestBudget
) -> Reading:
    [query], all_room = request.query_tokens, tensorizer.room(2)
    # One more than the request has left, so that a document over that limit is refused.
    most = budget.tokens_left + 1
    most = min(most, request.max_document_tokens or most)
    if count := request.max_document_windows:
        most = min(most, count * all_room + 1)
    document = tensorizer.tokenize_to_cut(text, most)
    kept = tensorizer.cut(document, most)
    least = max(1, all_room // _LEAST_DOCUMENT_FRACTION)
    queries = [query]
    if all_room - len(query) < min(len(kept), request.window or least, least):
        # The query is too long to stand whole beside the document, so it has windows too.
        prompt, room = tensorizer.prompt, all_room - min(len(kept), all_room // 2)
        query = budget.read(tensorizer, prompt + request.query)
        queries = [w.tokens for w in budget.listed(split(request.query, query, room, None, prompt))]
    room = all_room - max(map(len, queries))
    if not (size := request.window):
        kept, count = tensorizer.cut(kept, count and count * room), None
        if len(kept) > room:
            size = max(_PASSAGE_TOKENS, _PASSAGE_PER_QUERY_TOKEN * len(query))
    every = budget.listed(split(text, kept, room, size))
    windows = tensorizer.cut(every, count)
    rows = budget.take_windows(tensorizer.join(q, w.tokens) for w in windows for q in queries)
    spans = (span_of(window) for window in windows for _ in queries)
    truncated = len(kept) < len(document) or len(windows) < len(every)
    return Reading.in_windows(request.windowing("max"), rows, spans, truncated=truncated)
