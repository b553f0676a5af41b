"""What classification and regression share: one output for a whole text or pair."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product, starmap
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from berth.tasks.base import NOT_EMPTY, Strict, Text, one_or_many
from berth.tasks.limits import RequestBudget
from berth.tasks.windowing import (
    Aggregate,
    Reading,
    Window,
    WindowedRequest,
    is_read_at_once,
    span_of,
    split,
)
from berth.tokenization.tensorizer import Tensorizer, share_room
from berth.tokenization.tokenizer import TextOrPair


class TextPair(Strict):
    text: Text
    text_pair: Text | None = None


Item = str | TextPair


def as_pair(item: Item) -> TextPair:
    return TextPair(text=item) if isinstance(item, str) else item


def _as_object(value: object) -> object:
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, dict):
        return value
    raise ValueError('must be a string, or an object with "text" and "text_pair"')


def _keep_strings(items: object, as_pairs: ValidatorFunctionWrapHandler) -> Any:
    """Leaves a list of plain texts as it is, which spares making an object for each."""
    with suppress(ValidationError):
        return _TEXTS.validate_python(items, strict=True)
    return as_pairs(items)


_TEXTS: TypeAdapter[list[str]] = TypeAdapter(Annotated[list[Text], NOT_EMPTY])
_Pair = Annotated[TextPair, BeforeValidator(_as_object)]
Pairs = Annotated[list[_Pair], NOT_EMPTY, WrapValidator(_keep_strings), one_or_many(Item)]


def whole_pairs(items: Sequence[Item], prompt: str) -> list[TextOrPair]:
    """The inputs as the tokenizer takes them."""
    return [prompt + i if isinstance(i, str) else _as_tuple(i, prompt) for i in items]


def _as_tuple(item: TextPair, prompt: str) -> TextOrPair:
    return prompt + item.text if item.text_pair is None else (prompt + item.text, item.text_pair)


def read_pair(
    tensorizer: Tensorizer,
    item: TextPair,
    request: WindowedRequest,
    budget: RequestBudget,
    usual: Aggregate = "mean",
) -> Reading:
    """Tokenize a text or a pair, in windows if needed. `usual` is the default aggregate."""
    if not request.always_splits:
        row = tensorizer.cutting(request.truncation_side).encode(item.text, item.text_pair)
        if is_read_at_once(request, tensorizer, fits=not row.truncated):
            return Reading(budget.take([row]), row.truncated)
    windowing = request.windowing(usual)
    sides = _sides(tensorizer.with_offsets(), item, windowing.size, budget)
    # For `max`, every window of one text is paired with every window of the other. A mean over all
    # those pairs would call two copies of a long text different, so `mean` pairs the windows in
    # order.
    meet = product if windowing.aggregate == "max" else _side_by_side
    rows = budget.take_windows(tensorizer.join(*(w.tokens for w in both)) for both in meet(*sides))
    return Reading.in_windows(windowing, rows, starmap(span_of, meet(*sides)))


def _sides(
    tensorizer: Tensorizer, item: TextPair, window: int | None, budget: RequestBudget
) -> list[list[Window]]:
    prompt = tensorizer.prompt
    first = budget.read(tensorizer, prompt + item.text)
    if item.text_pair is None:
        return [budget.listed(split(item.text, first, tensorizer.room(1), window, prompt))]
    second = budget.read(tensorizer, item.text_pair)
    first_room, second_room = share_room(len(first), len(second), tensorizer.room(2))
    return [
        budget.listed(split(item.text, first, first_room, window, prompt)),
        budget.listed(split(item.text_pair, second, second_room, window)),
    ]


def _side_by_side(*sides: list[Window]) -> Iterable[tuple[Window, ...]]:
    """Pair each window of the longer text with the window equally far into the other text."""
    count = max(map(len, sides))
    return (tuple(side[i * len(side) // count] for side in sides) for i in range(count))
