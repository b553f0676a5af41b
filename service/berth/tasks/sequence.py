"""What classification and regression share: one output for a whole text or pair."""

from collections.abc import Iterator
from itertools import product
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from berth.errors import LimitExceededError
from berth.tasks.base import NOT_EMPTY, Logits, Request, RequestBudget, Strict, Text, one_or_many
from berth.text import windows
from berth.text.tensorizer import Row, Tensorizer, share_room
from berth.text.tokenizer import Tokens

_OVERLAP_FRACTION = 8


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


class SequenceRequest(Request):
    inputs: Annotated[list[Item], NOT_EMPTY, one_or_many(str | TextPair)]
    overflow: Literal["truncate", "window", "error"] = Field(
        "truncate",
        description="For an input longer than the model reads: cut it, "
        "read all of it in windows and average them by length, or refuse it.",
    )


def encode_rows(
    tensorizer: Tensorizer, item: TextPair, request: SequenceRequest, budget: RequestBudget
) -> list[Row]:
    if request.overflow == "window":
        return budget.take(_windows(tensorizer, item, budget))
    row = tensorizer.numberize(item.text, item.text_pair)
    if request.overflow == "error":
        refuse_if_cut(row, tensorizer, 'Set overflow to "truncate" or "window".')
    return budget.take([row])


def refuse_if_cut(row: Row, tensorizer: Tensorizer, fix: str) -> None:
    if row.truncated:
        raise LimitExceededError(
            f"longer than the model's limit of {tensorizer.max_length} tokens. {fix}"
        )


def average_by_length(values: Logits, rows: list[Row]) -> Logits:
    """Merge `[rows, outputs]` into `[outputs]`."""
    if len(rows) == 1:
        return values.reshape(-1)
    lengths = np.array([len(row) for row in rows])
    merged: Logits = (values * lengths[:, None]).sum(axis=0) / lengths.sum()
    return merged


def _windows(tensorizer: Tensorizer, item: TextPair, budget: RequestBudget) -> Iterator[Row]:
    """Every window of the text, beside every window of its pair."""
    whole = [tensorizer.prompt + item.text, item.text_pair]
    texts = [budget.read(tensorizer, text) for text in whole if text is not None]
    room = tensorizer.room(len(texts))
    sizes = share_room(len(texts[0]), len(texts[1]), room) if len(texts) == 2 else (room,)
    prompts = (int(np.count_nonzero(texts[0].offsets[:, 1] <= len(tensorizer.prompt))), 0)
    sides = map(_side_windows, texts, sizes, prompts if tensorizer.prompt else (0, 0))
    return (tensorizer.join(*parts) for parts in product(*sides))


def _side_windows(tokens: Tokens, size: int, prompt_tokens: int) -> list[Tokens]:
    """Each window starts with the prompt, or as much as leaves half of it for the text."""
    kept = min(prompt_tokens, size // 2)
    prompt, text, size = tokens[:kept], tokens[kept:], size - kept
    spans = windows.sliding(len(text), size or 1, size // _OVERLAP_FRACTION)
    return [prompt + text[span] if kept else text[span] for span in spans]
