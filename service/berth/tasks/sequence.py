"""What classification and regression share: one output for a whole text or pair."""

from itertools import product, starmap
from typing import Annotated

from pydantic import BeforeValidator

from berth.tasks.base import NOT_EMPTY, Strict, Text, one_or_many
from berth.tasks.limits import RequestBudget
from berth.tasks.windowing import (
    Reading,
    Window,
    WindowedRequest,
    span_of,
    split,
    too_long,
)
from berth.text.tensorizer import Row, Tensorizer, share_room


class TextPair(Strict):
    text: Text
    text_pair: Text | None = None


def _as_pair(value: object) -> object:
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, dict):
        return value
    raise ValueError('must be a string, or an object with "text" and "text_pair"')


Item = Annotated[TextPair, BeforeValidator(_as_pair)]


class SequenceRequest(WindowedRequest):
    inputs: Annotated[list[Item], NOT_EMPTY, one_or_many(str | TextPair)]


def encode_rows(
    tensorizer: Tensorizer, item: TextPair, request: SequenceRequest, budget: RequestBudget
) -> Reading:
    if request.is_windowed:
        sides = _sides(tensorizer, item, request, budget)
        # Every window of the text meets every window of its pair.
        rows = budget.take(tensorizer.join(*(w.tokens for w in both)) for both in product(*sides))
        return Reading.in_windows(request, rows, starmap(span_of, product(*sides)))
    row = tensorizer.cutting(request.truncation_side).numberize(item.text, item.text_pair)
    return Reading(budget.take([row]), row.truncated).checked(request, tensorizer)


def refuse_if_cut(row: Row, tensorizer: Tensorizer, fix: str) -> None:
    if row.truncated:
        raise too_long(tensorizer, fix)


def _sides(
    tensorizer: Tensorizer, item: TextPair, request: SequenceRequest, budget: RequestBudget
) -> list[list[Window]]:
    prompt, window = tensorizer.prompt, request.window
    first = budget.read(tensorizer, prompt + item.text)
    if item.text_pair is None:
        return [split(item.text, first, tensorizer.room(1), window, prompt)]
    second = budget.read(tensorizer, item.text_pair)
    first_room, second_room = share_room(len(first), len(second), tensorizer.room(2))
    return [
        split(item.text, first, first_room, window, prompt),
        split(item.text_pair, second, second_room, window),
    ]
