"""What every task has: a request, a result, and the steps between them and the model's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from functools import partial
from types import UnionType
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar, Union, get_args, get_origin

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from berth.errors import InvalidRequestError, invalid
from berth.repository.manifest import Manifest
from berth.tasks.heads import HeadKind
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded, Packed, Prepared
from berth.tokenization.batch import TokenBatch
from berth.tokenization.tensorizer import Tensorizer
from berth.tokenization.tokenizer import TextOrPair

# A length rule makes pydantic decode the string, so it rejects a lone surrogate.
Text = Annotated[str, Field(min_length=0)]
# JSON has one kind of number, and some clients write 3 as 3.0.
WHOLE = BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)
Count = Annotated[int, Field(ge=1), WHOLE]
Confidence = Annotated[float, Field(ge=0, le=1)]
Truncated = Annotated[bool, Field(description="Whether the input was truncated.")]

ANY_TASK = "*"

_CHARACTERS_PER_INPUT = 100
_PLAIN_RESULT_BYTES = 45
# The size of one tokenizer call. Its results take a hundred times the memory of their text.
_BATCH_CHARACTERS = 128 * 1024
# A batched call waits for the tokenizer's threads, which the event loop must never do.
_LEAST_BATCH_CHARACTERS = 8192

ItemT = TypeVar("ItemT")
ModelT = TypeVar("ModelT", bound=BaseModel)
RequestT = TypeVar("RequestT", bound="Request")
ResultT = TypeVar("ResultT")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)


class Request(Strict):
    model: Text | None = Field(
        None,
        description="A name, NAME@VERSION or a source id. "
        "May be left out when only one loaded model fits the route.",
    )
    inputs: list[Any]


def validate(request_type: type[ModelT], given: object) -> ModelT:
    """Return `given` as a `request_type`, or raise an error that names the first wrong field."""
    try:
        return request_type.model_validate(given)
    except ValidationError as error:
        raise invalid(error) from None


def with_example(**request: Any) -> ConfigDict:
    """A request's `model_config`, for the OpenAPI schema."""
    return ConfigDict(json_schema_extra={"examples": [request]})


def plain_type(annotation: Any) -> Any:
    """`int` for `Annotated[int, ...] | None`, `list` for `list[str]`, and so on."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return plain_type(parts[0])
    return type(parts[0]) if origin is Literal else origin or annotation


def takes(kind: type, annotation: Any) -> bool:
    """Whether `kind` is among an annotation's alternatives, as `dict` in `float | dict[...]`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return any(takes(kind, part) for part in get_args(annotation))
    return (get_origin(annotation) or annotation) is kind


def choices_of(field: FieldInfo) -> tuple[Any, ...]:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def one_or_many(item: Any) -> BeforeValidator:
    """Let one item stand in place of the list of inputs."""
    many = Annotated[list[item], Field(min_length=1)]
    return BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=item | many,
    )


def _distinct(labels: list[str]) -> list[str]:
    if len(set(labels)) < len(labels):
        raise ValueError("a label is given twice")
    return labels


DISTINCT_LABELS = AfterValidator(_distinct)
NOT_EMPTY = Field(min_length=1, fail_fast=True)
Texts = Annotated[list[Text], NOT_EMPTY, one_or_many(str)]


class Task(ABC, Generic[ItemT, RequestT, ResultT]):
    """One task on one model. It knows no transport and no backend."""

    name: ClassVar[str]
    runs_on: ClassVar[str] = ""
    """For a derived task: the task of the models that serve it, or `ANY_TASK`."""
    chosen_by: ClassVar[str] = ""
    """With `runs_on`: the option that asks such a model for this task."""
    runs_model: ClassVar[bool] = True
    """Whether the task runs the model. If not, `encode` gives no sequences."""
    reports_confidences: ClassVar[bool] = True
    """Whether scores are confidences. If a client chose their scale, thresholds mean nothing."""
    head: ClassVar[HeadKind]
    has_labels: ClassVar[bool] = False
    """Whether the head's outputs have names."""
    has_one_output: ClassVar[bool] = False
    has_margin: ClassVar[bool] = False
    """Whether its answers are discrete and `encode` gives their margin, as --recheck needs."""
    route: ClassVar[str] = ""
    summary: ClassVar[str]
    request_type: ClassVar[type[Request]]
    result_type: ClassVar[Any]
    fields: ClassVar[dict[str, bool]] = {"text": True}
    """The texts of an item, and whether each is required. An item of one text is a string."""

    def __init__(self, manifest: Manifest, tensorizer: Tensorizer) -> None:
        self.manifest = manifest
        self.tensorizer = tensorizer

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        """The task's options. Each becomes a flag, a protocol parameter and a keyword argument."""
        fields = cls.request_type.model_fields
        return {name: field for name, field in fields.items() if name not in Request.model_fields}

    @classmethod
    def why_unsupported(cls, manifest: Manifest) -> str | None:
        """Why a model cannot serve this task, as a sentence that follows its name."""
        needed = cls.runs_on or cls.name
        fits = needed in (manifest.task, ANY_TASK)
        return None if fits else f"is a {manifest.task} model, not {needed}."

    def check_options(self, request: RequestT, budget: RequestBudget) -> None:
        """Refuse options that this model or this server cannot honour."""

    def check_labels(self, request: RequestT, elsewhere: Collection[str]) -> None:
        """Refuse an option that names a label which the model lacks.

        `elsewhere` holds the labels of the model's other versions, which are accepted and have
        no effect. So a client can name a new version's label before a canary, and after a
        rollback.
        """

    def characters(self, item: ItemT, request: RequestT) -> int:
        """Estimate the cost of encoding an input, in characters."""
        texts = [item] if isinstance(item, str) else vars(item).values()
        return _CHARACTERS_PER_INPUT + sum(len(text) for text in texts if text)

    def texts(self, item: ItemT, request: RequestT) -> list[str]:
        """The texts that `encode` will tokenize, for batching. Any other is tokenized alone."""
        first, *others = [item] if isinstance(item, str) else vars(item).values()
        return [self.tensorizer.prompt + first, *filter(None, others)]

    def reads_offsets(self, request: RequestT) -> bool:
        return True

    @abstractmethod
    def encode(self, item: ItemT, request: RequestT, budget: RequestBudget) -> Encoded[ResultT]:
        """Tokenize one input, of any length and with any options."""

    def preprocess(self, request: RequestT, budget: RequestBudget) -> Prepared[ResultT]:
        """Tokenize a request."""
        return Prepared(None, self._encode_each(range(len(request.inputs)), request, budget))

    def _encode_each(
        self, indices: Sequence[int], request: RequestT, budget: RequestBudget
    ) -> dict[int, Encoded[ResultT]]:
        items, encoded = request.inputs, {}
        sizes = [self.characters(items[index], request) for index in indices]
        is_batched = len(sizes) > 1 and sum(sizes) >= _LEAST_BATCH_CHARACTERS
        for chunk in _chunks(sizes):
            own, task = indices[chunk], copy(self) if is_batched else self
            with ExitStack() as stack:
                if is_batched:
                    texts = (text for index in own for text in self.texts(items[index], request))
                    primed = self.tensorizer.knowing(texts, offsets=self.reads_offsets(request))
                    task.tensorizer = stack.enter_context(primed)
                for index in own:
                    try:
                        encoded[index] = task.encode(items[index], request, budget)
                    except InvalidRequestError as error:
                        raise type(error)(str(error), index=index) from None
        return encoded

    def reply_bytes(self, result: ResultT) -> int:
        """Estimate a result's size as JSON."""
        return len(to_json(result))

    def plain(self, result: ResultT) -> Any:
        """The result as users get it, with lists in place of any arrays."""
        return result


class PackedTask(Task[ItemT, RequestT, ResultT]):
    """A task with one short output for each sequence, so that many inputs are decoded at once.

    An input that fits the model is tokenized straight into a `TokenBatch`, and `postprocess`
    gives the result that `encode` would. Any other input goes to `encode`.
    """

    @abstractmethod
    def whole_texts(self, request: RequestT) -> Sequence[TextOrPair] | None:
        """Each input as the model reads it, prompt included. None if the options need `encode`."""

    @abstractmethod
    def postprocess(self, request: RequestT, outputs: Logits) -> list[ResultT]:
        """The results of inputs that fit, from the model's `[inputs, width]`."""

    def margins(self, request: RequestT, outputs: Logits) -> Logits:
        """The margin of each input that fits, as `Encoded.margin` defines it."""
        return np.zeros(len(outputs))

    def result_bytes(self, request: RequestT) -> int:
        """Estimate the JSON size of one result of `postprocess`."""
        return _PLAIN_RESULT_BYTES

    def preprocess(self, request: RequestT, budget: RequestBudget) -> Prepared[ResultT]:
        texts = (self.tensorizer.encodes_batches and self.whole_texts(request)) or ()
        packed, count = self._pack(texts, request, budget), len(request.inputs)
        if packed and len(packed.inputs) == count:
            return Prepared(packed)
        others = sorted(set(range(count)).difference(packed.inputs if packed else ()))
        return Prepared(packed, self._encode_each(others, request, budget))

    def _pack(
        self, texts: Sequence[TextOrPair], request: RequestT, budget: RequestBudget
    ) -> Packed[ResultT] | None:
        tensorizer, most = self.tensorizer, self.tensorizer.likely_fit
        sizes = [len(t) if isinstance(t, str) else len(t[0]) + len(t[1]) for t in texts]
        tried = [index for index, size in enumerate(sizes) if size <= most]
        if len(tried) < len(texts):
            texts, sizes = [texts[i] for i in tried], [sizes[i] for i in tried]
        inputs: list[int] = []
        batches = []
        for chunk in _chunks(sizes):
            own = tried[chunk]
            work = sum(sizes[chunk]) + _CHARACTERS_PER_INPUT * len(own)
            batch = tensorizer.encode_batch(texts[chunk], work)
            if len(batch.input_ids) > tensorizer.max_length:
                fitting = np.flatnonzero(batch.lengths <= tensorizer.max_length).tolist()
                if not fitting:
                    continue
                if len(fitting) < len(own):
                    batch, own = batch.select(fitting), [own[i] for i in fitting]
            budget.take_batch(batch, own)
            inputs += own
            batches.append(batch)
        if not inputs:
            return None
        postprocess, margins = partial(self.postprocess, request), partial(self.margins, request)
        size = len(inputs) * self.result_bytes(request)
        return Packed(inputs, TokenBatch.concatenate(batches), postprocess, margins, size)


def _chunks(sizes: Sequence[int]) -> Iterator[slice]:
    """Split the inputs into slices of about the right size for one tokenizer call."""
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= _BATCH_CHARACTERS or stop == len(sizes):
            yield slice(start, stop)
            start, total = stop, 0


def item_of(texts: Mapping[str, str]) -> object:
    """Convert texts by field name to an item of a request's `inputs`."""
    return texts["text"] if texts.keys() == {"text"} else dict(texts)
