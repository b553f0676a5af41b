"""A vector for each token of a query or a document, as ColBERT gives."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, get_args

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.repository.manifest import Manifest
from berth.tasks import heads
from berth.tasks.base import Task, Texts, Truncated, with_example
from berth.tasks.late_interaction import InputType, SideReader
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded
from berth.tasks.windowing import LongTextRequest
from berth.tokenization.tensorizer import Tensorizer

_BYTES_PER_VALUE = {"float": 12, "base64": 16 / 3}


class MultiVectorRequest(LongTextRequest):
    model_config = with_example(inputs=["When is high tide?"], input_type="query")

    inputs: Texts
    input_type: InputType = Field(
        "document", description="Whether the texts are queries or documents."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="`base64` takes under half the bytes, and is far quicker to parse."
    )


class MultiVectorEmbedded(TypedDict):
    embeddings: Annotated[
        list[list[float]] | str,
        Field(description="A vector for each token. In base64: little-endian float32, row by row."),
    ]
    shape: NotRequired[
        Annotated[list[int], Field(description="With base64: [vectors, dimensions].")]
    ]
    truncated: Truncated


class TokenVectors(TypedDict):
    """The internal form of `MultiVectorEmbedded`, until a transport serializes it."""

    embeddings: Logits | str
    shape: NotRequired[list[int]]
    truncated: bool


class MultiVectorEmbedding(Task[str, MultiVectorRequest, TokenVectors]):
    name = "multi_vector_embedding"
    head = heads.MULTI_VECTOR
    route = "multi-vector"
    summary = "Embed each token of queries or documents"
    request_type = MultiVectorRequest
    result_type = MultiVectorEmbedded

    def __init__(self, manifest: Manifest, tensorizer: Tensorizer) -> None:
        super().__init__(manifest, tensorizer)
        self._readers = {side: SideReader(manifest, side) for side in get_args(InputType)}
        self._size = int(manifest.outputs[0].shape[-1])

    def check_options(self, request: MultiVectorRequest, budget: RequestBudget) -> None:
        request.check_windows(self.tensorizer, budget)

    def texts(self, item: str, request: MultiVectorRequest) -> list[str]:
        prompt = self._readers[request.input_type].prompt
        return [prompt, prompt + item]

    def reads_offsets(self, request: MultiVectorRequest) -> bool:
        return False

    def encode(
        self, item: str, request: MultiVectorRequest, budget: RequestBudget
    ) -> Encoded[TokenVectors]:
        reader = self._readers[request.input_type]
        reading = reader.read(self.tensorizer, item, request, budget)
        reader.refuse_if_cut(reading, request)
        values = reader.count_vectors(reading.rows) * self._size
        budget.reserve_reply(int(values * _BYTES_PER_VALUE[request.encoding_format]))

        def decode(outputs: Sequence[Logits]) -> TokenVectors:
            vectors = np.concatenate(reader.vectors(reading.rows, outputs), dtype="<f4")
            if request.encoding_format == "float":
                return TokenVectors(embeddings=vectors, truncated=reading.truncated)
            packed, shape = base64.b64encode(vectors.tobytes()).decode(), list(vectors.shape)
            return TokenVectors(embeddings=packed, shape=shape, truncated=reading.truncated)

        return Encoded(reading.rows, decode)

    def reply_bytes(self, result: TokenVectors) -> int:
        own = result["embeddings"]
        return len(own) if isinstance(own, str) else int(own.size * _BYTES_PER_VALUE["float"])

    def plain(self, result: TokenVectors) -> Any:
        own = result["embeddings"]
        return result if isinstance(own, str) else {**result, "embeddings": own.tolist()}


def token_vectors(result: Any) -> Logits:
    """A result's `[tokens, values]`, from an array, lists or base64."""
    if isinstance(own := result["embeddings"], str):
        return np.frombuffer(base64.b64decode(own), "<f4").reshape(result["shape"])
    return np.asarray(own, np.float32)
