"""Splits a long text into windows, and combines their outputs into one result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Self, TypeVar, cast

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from berth.errors import InvalidRequestError, LimitExceededError
from berth.tasks.base import WHOLE, Request
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tokenization import windows
from berth.tokenization.chunks import by_sentence
from berth.tokenization.spans import after_marks, without_spaces
from berth.tokenization.tensorizer import Tensorizer, TokenSequence
from berth.tokenization.tokenizer import Tokens

_LEAST_WINDOW = 8
_OVERLAP_FRACTION = 8

ResultT = TypeVar("ResultT")

Aggregate = Literal["mean", "max"]
WindowSize = Annotated[int, Field(ge=_LEAST_WINDOW), WHOLE]

AGGREGATE_MEANING = (
    "How to combine a long text's windows: their mean by length, or each value's maximum."
)
WINDOW_MEANING = "Split the text at sentence ends, into windows of at most this many tokens."
WINDOWS_MEANING = Field(description="With `return_windows`: each window's result, in order.")


class Windowing(NamedTuple):
    """How a long text is split into windows, and how their results are combined."""

    size: int | None
    aggregate: Aggregate
    is_listed: bool


class LongTextRequest(Request):
    overflow: Literal["window", "truncate", "error"] = Field(
        "window",
        description="For an input longer than the model reads at once: read all of it in windows, "
        "truncate it, or refuse it.",
    )
    truncation_side: Literal["right", "left"] | None = Field(
        None,
        description="Truncate a long text at this end. "
        "Default, with `overflow: truncate`: the model's own side.",
    )

    @property
    def is_windowed(self) -> bool:
        return self.overflow == "window"

    @property
    def always_splits(self) -> bool:
        """Whether even a text that fits is read in windows, which needs its tokens' offsets."""
        return False

    def windowing(self, usual: Aggregate) -> Windowing:
        return Windowing(None, usual, is_listed=False)

    def check_windows(self, tensorizer: Tensorizer, budget: RequestBudget) -> None:
        if self.is_windowed:
            budget.advice = ' Or set overflow to "truncate", to cut each long text.'


class WindowedRequest(LongTextRequest):
    window: WindowSize | None = Field(
        None, description=f"{WINDOW_MEANING} If left out: as many as fit."
    )
    aggregate: Aggregate | None = Field(
        None,
        description=f"{AGGREGATE_MEANING} If left out: `max` where each label is scored on its "
        "own, and otherwise `mean`.",
    )
    return_windows: bool = Field(False, description="Also return each window's offsets and result.")

    @property
    def window_size(self) -> int | None:
        """The size of the windows that cover the whole text, as opposed to `flag`'s passages."""
        return self.window

    @property
    def always_splits(self) -> bool:
        return self.return_windows or self.window_size is not None

    def windowing(self, usual: Aggregate) -> Windowing:
        return Windowing(self.window_size, self.aggregate or usual, self.return_windows)

    def check_windows(self, tensorizer: Tensorizer, budget: RequestBudget) -> None:
        super().check_windows(tensorizer, budget)
        if self.always_splits and not self.is_windowed:
            name = "window" if self.window_size else "return_windows"
            raise InvalidRequestError('needs overflow set to "window"', field=name)
        check_window_size(self.window, tensorizer)


def check_window_size(window: int | None, tensorizer: Tensorizer) -> None:
    if (window or 0) > tensorizer.max_length:
        raise InvalidRequestError(
            f"over the model's limit of {tensorizer.max_length} tokens", field="window"
        )


class Span(TypedDict):
    start: int
    end: int


class PairSpan(Span):
    pair_start: NotRequired[
        Annotated[int, Field(description="For a pair: the offset in `text_pair`.")]
    ]
    pair_end: NotRequired[int]


@dataclass(frozen=True, slots=True)
class Window:
    tokens: Tokens
    start: int
    end: int
    """`start` and `end` are offsets into the text as it was sent, without its prompt."""


def split(
    text: str,
    tokens: Tokens,
    room: int,
    window: int | None,
    prompt: str = "",
    *,
    whole_sentences: bool = False,
) -> Iterator[Window]:
    """Split `text` into windows. `tokens` are those of `prompt + text`.

    By default, windows fill `room` and overlap, and the prompt may take at most half of each.
    With `window` or `whole_sentences`, each has the whole prompt and ends at a sentence, since
    models misjudge fragments.
    """
    in_prompt = int(np.count_nonzero(tokens.offsets[:, 1] <= len(prompt))) if prompt else 0
    kept = in_prompt if window or whole_sentences else min(in_prompt, room // 2)
    if kept and room <= kept and room < len(tokens):
        raise LimitExceededError(f"the prompt's {kept} tokens leave a window no room for the text")
    own = Tokens(tokens.ids[kept:], np.maximum(tokens.offsets[kept:] - len(prompt), 0))
    size = min(room - kept, window or room) or 1
    if window or whole_sentences:
        spans = by_sentence(text, own, size)
    else:
        spans = windows.sliding(len(own), size, size // _OVERLAP_FRACTION)
    for span in spans:
        part = own[span]
        start, end = (int(part.offsets[0, 0]), int(part.offsets[-1, 1])) if len(part) else (0, 0)
        following = int(own.offsets[span.stop, 0]) if span.stop < len(own) else len(text)
        start, end = without_spaces(text, start, after_marks(text, end, following) if end else 0)
        yield Window(tokens[:kept] + part if kept else part, start, end)


def span_of(first: Window, pair: Window | None = None) -> PairSpan:
    span = PairSpan(start=first.start, end=first.end)
    return span | {"pair_start": pair.start, "pair_end": pair.end} if pair else span


@dataclass(frozen=True, slots=True)
class Reading:
    """One input's sequences, and how to combine their `[windows, values]` into a result."""

    rows: list[TokenSequence]
    truncated: bool
    lengths: Sequence[int] = (1,)
    """Each window's weight in a mean."""
    aggregate: Aggregate = "mean"
    spans: Sequence[PairSpan] = ()
    """Empty, unless the result is to list its windows."""

    @classmethod
    def in_windows(
        cls,
        windowing: Windowing,
        rows: list[TokenSequence],
        spans: Iterable[PairSpan],
        *,
        rows_each: int = 1,
        truncated: bool = False,
    ) -> Self:
        lengths = [len(row) for row in rows[::rows_each]]
        listed = list(spans) if windowing.is_listed else ()
        return cls(rows, truncated, lengths, windowing.aggregate, listed)

    @property
    def takes_highest(self) -> bool:
        return self.aggregate == "max" and len(self.lengths) > 1

    def merged(self, values: Logits) -> Logits:
        if len(self.lengths) == 1:
            return values.reshape(-1)
        if self.takes_highest:
            highest: Logits = values.max(axis=0)
            return highest
        lengths = np.array(self.lengths)
        mean: Logits = np.einsum("w,wv->v", lengths, values) / lengths.sum()
        return mean

    def result(self, values: Logits, result_of: Callable[[Logits, bool], ResultT]) -> ResultT:
        """Build the result.

        `result_of` takes one window's values or the merged ones, and `truncated`.
        """
        result: Any = result_of(self.merged(values), self.truncated)
        if self.spans:
            each: Iterable[Any] = (result_of(own, False) for own in values)
            result["windows"] = [span | own for span, own in zip(self.spans, each, strict=True)]
        return cast(ResultT, result)


def is_read_at_once(request: LongTextRequest, tensorizer: Tensorizer, *, fits: bool) -> bool:
    """Whether an input runs as one sequence, truncated if need be, and not in windows."""
    if not fits and request.overflow == "error":
        raise LimitExceededError(
            f"longer than the model's limit of {tensorizer.max_length} tokens. "
            'Set overflow to "window" or "truncate".'
        )
    return fits or not request.is_windowed
