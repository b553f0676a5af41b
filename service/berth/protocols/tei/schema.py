"""TEI's requests, replies and errors. The requests' defaults are TEI's."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from typing_extensions import TypedDict

from berth.errors import (
    BerthError,
    InvalidRequestError,
    ModelFailedError,
    NotReadyError,
    OverloadedError,
    UnauthorizedError,
    WrongTaskError,
)
from berth.protocols.bodies import must_be
from berth.protocols.compat.calls import CompatRequest
from berth.protocols.http import ErrorFormat
from berth.protocols.openai import OpenAiRequest
from berth.tasks.base import Count, Text, with_example


class EmptyError(InvalidRequestError):
    """An empty text or list, for which TEI has a status of its own."""

    def __init__(self, field: str, index: int | None = None) -> None:
        super().__init__("cannot be empty", field=field, index=index)


def _refuse_empty(field: str, items: Sequence[object]) -> None:
    if not items:
        raise EmptyError(field)
    for index, item in enumerate(items):
        if item in ("", []):
            raise EmptyError(field, index)


def _batch_of(item: Any) -> Any:
    """The type of a field that takes one item or a list, and gives a list with no empty item."""

    def as_batch(given: object, info: ValidationInfo) -> list[Any]:
        is_token_ids = isinstance(given, list) and given and isinstance(given[0], int)
        batch = given if isinstance(given, list) and not is_token_ids else [given]
        _refuse_empty(info.field_name or "inputs", batch)
        return batch

    wrap = BeforeValidator(as_batch, json_schema_input_type=item | list[item])
    return Annotated[list[item], Field(fail_fast=True), wrap]


def is_batch_of_pairs(inputs: object) -> bool:
    """Whether `/predict`'s inputs are a batch. A flat list of two texts is one pair."""
    return isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], list)


def _as_pairs(inputs: object) -> object:
    if is_batch_of_pairs(inputs):
        return inputs
    return [inputs if isinstance(inputs, list) else [inputs]]


_TEXTS = with_example(inputs=["A warm, funny film."])

_TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(fail_fast=True)]
_TextsOrIds: Any = _batch_of(Annotated[str | _TokenIds, must_be("a text or a list of token ids")])
_Texts: Any = _batch_of(Text)
_IdLists: Any = _batch_of(Annotated[_TokenIds, must_be("a list of token ids")])
_Pair = Annotated[
    list[str],
    Field(min_length=1, max_length=2),
    must_be("a text, a pair as [text, text], or a batch as [[text], [text, text], ...]"),
]
_Prompt = Annotated[Text | None, Field(description="One of the model's. If left out: no prompt.")]


class _Fields(CompatRequest):
    model_config = ConfigDict(strict=True)


class TeiTruncation(_Fields):
    truncate: bool = Field(True, description="If false, a text that is too long is refused.")
    truncation_direction: Literal["right", "left", "Right", "Left"] = Field(
        "right", description="The end that a cut text loses."
    )


class TeiPrompted(TeiTruncation):
    prompt_name: _Prompt = None


class TeiSparseRequest(TeiPrompted):
    model_config = _TEXTS

    inputs: _TextsOrIds


class TeiEmbedRequest(TeiSparseRequest):
    normalize: bool = Field(True, description="If false, a vector is left as the model gives it.")
    dimensions: Count | None = None


class TeiOpenAiRequest(OpenAiRequest):
    @model_validator(mode="before")
    @classmethod
    def _check_not_empty(cls, body: dict[str, Any]) -> dict[str, Any]:
        inputs = body.get("input")
        _refuse_empty("input", inputs if isinstance(inputs, list) else [inputs])
        return body


class TeiSparseValue(TypedDict):
    index: int
    value: float


class TeiSentences(_Fields):
    source_sentence: Text
    sentences: list[Text] = Field(fail_fast=True)

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        _refuse_empty("inputs.sentences", self.sentences)
        if not self.source_sentence:
            raise EmptyError("inputs.source_sentence")
        return self


class TeiSimilarityRequest(TeiPrompted):
    model_config = with_example(inputs={"source_sentence": "Rain.", "sentences": ["It pours."]})

    inputs: TeiSentences
    parameters: TeiPrompted | None = None


class TeiRerankRequest(TeiTruncation):
    model_config = with_example(query="When is high tide?", texts=["At noon.", "It rains."])

    query: Text
    texts: list[Text] = Field(fail_fast=True)
    raw_scores: bool = Field(False, description="Logits, in place of their sigmoid.")
    return_text: bool = False
    top_n: Count | None = Field(None, description="Not TEI's, but LiteLLM sends it.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_coheres_fields(cls, body: dict[str, Any]) -> dict[str, Any]:
        if "documents" in body and "texts" not in body:
            raise InvalidRequestError(
                "belongs to Cohere's and Jina's API. Add /v1 to the server's URL.",
                field="documents",
            )
        for name in ("max_chunks_per_doc", "max_tokens_per_doc"):
            if body.get(name) is not None:
                raise InvalidRequestError(
                    'belongs to Cohere\'s API. Use /v1/rerank, or set overflow to "window".',
                    field=name,
                )
        return body

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.texts:
            raise EmptyError("texts")
        return self


class TeiRank(TypedDict):
    index: int
    text: NotRequired[str]
    score: float


class TeiPredictRequest(TeiTruncation):
    model_config = with_example(inputs="A warm, funny film.")

    inputs: Annotated[
        list[_Pair],
        Field(fail_fast=True),
        BeforeValidator(_as_pairs, json_schema_input_type=str | _Pair | list[_Pair]),
    ] = Field(description="A text, a pair as [text, text], or a batch of [text] and [text, text].")
    raw_scores: bool = Field(False, description="Logits, in place of their softmax.")

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        _refuse_empty("inputs", ["".join(pair) for pair in self.inputs])
        return self


class TeiPrediction(TypedDict):
    score: float
    label: str


class TeiTokenizeRequest(_Fields):
    model_config = _TEXTS

    inputs: _Texts
    add_special_tokens: bool = True
    prompt_name: _Prompt = None


class TeiToken(TypedDict):
    id: int
    text: str
    special: bool
    start: Annotated[int | None, Field(description="In UTF-8 bytes of the prompt and the text.")]
    stop: int | None


class TeiDecodeRequest(_Fields):
    model_config = with_example(ids=[[7, 8]])

    ids: _IdLists
    skip_special_tokens: bool = True


class TeiVertexRequest(_Fields):
    model_config = with_example(instances=[{"inputs": "A warm, funny film."}])

    instances: list[dict[str, Any]] = Field(fail_fast=True, description="Requests to `POST /`.")


class TeiVertexReply(TypedDict):
    predictions: list[Any]


class TeiInfo(TypedDict):
    model_id: str
    model_sha: str
    model_dtype: str
    served_model_name: str
    model_type: dict[Literal["embedding", "classifier", "reranker"], dict[str, Any]]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_batch_requests: int
    max_client_batch_size: int
    auto_truncate: bool
    tokenization_workers: int
    version: Annotated[str, Field(description="Berth's.")]
    sha: None
    docker_label: None


ErrorKind = Literal["Unhealthy", "Backend", "Overloaded", "Validation", "Empty"]


class TeiError(TypedDict):
    error: str
    error_type: ErrorKind


class TeiOpenAiError(TypedDict):
    message: str
    code: Annotated[int, Field(description="The status.")]
    type: ErrorKind
    error_type: Annotated[ErrorKind, Field(description="As TEI's OpenAPI file names `type`.")]


_KINDS: dict[type[BerthError], tuple[int, ErrorKind]] = {
    EmptyError: (400, "Empty"),
    WrongTaskError: (424, "Backend"),
    ModelFailedError: (424, "Backend"),
    OverloadedError: (429, "Overloaded"),
    NotReadyError: (503, "Unhealthy"),
}


def _status_and_kind(error: BerthError) -> tuple[int, ErrorKind]:
    for error_type, theirs in _KINDS.items():
        if isinstance(error, error_type):
            return theirs
    return error.status, "Validation" if error.status < 500 else "Backend"


class TeiErrors(ErrorFormat):
    """TEI's statuses and shape. A 401 keeps Berth's shape, and metrics and logs Berth's codes."""

    body_type: ClassVar[Any] = TeiError

    def status(self, error: BerthError) -> int:
        return _status_and_kind(error)[0]

    def body(self, error: BerthError) -> object:
        if isinstance(error, UnauthorizedError):
            return super().body(error)
        return self._shaped(str(error), *_status_and_kind(error))

    def _shaped(self, message: str, status: int, kind: ErrorKind) -> object:
        return TeiError(error=message, error_type=kind)


class TeiOpenAiErrors(TeiErrors):
    """The shape of TEI's errors on `/embeddings`."""

    body_type = TeiOpenAiError

    def _shaped(self, message: str, status: int, kind: ErrorKind) -> object:
        return TeiOpenAiError(message=message, code=status, type=kind, error_type=kind)
