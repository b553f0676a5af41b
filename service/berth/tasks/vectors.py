"""What dense and sparse embeddings share: one text, with a prompt before it."""

from typing import TypeVar

import numpy as np

from berth.tasks.base import ResultT, Task
from berth.tasks.limits import RequestBudget
from berth.tasks.prompts import PromptedRequest
from berth.tasks.windowing import (
    Aggregate,
    LongTextRequest,
    Reading,
    is_read_at_once,
    span_of,
    split,
)
from berth.tokenization.tokenizer import Tokens

TextOrTokens = str | Tokens
"""TEI's routes also take token ids."""

_CHARACTERS_PER_TOKEN = 4


class VectorRequest(LongTextRequest, PromptedRequest):
    pass


RequestT = TypeVar("RequestT", bound=VectorRequest)


class VectorTask(Task[TextOrTokens, RequestT, ResultT]):
    def check_options(self, request: RequestT, budget: RequestBudget) -> None:
        request.check_prompt(self.manifest)
        request.check_windows(self.tensorizer, budget)

    def characters(self, item: TextOrTokens, request: RequestT) -> int:
        own = 0 if isinstance(item, str) else _CHARACTERS_PER_TOKEN * len(item)
        return own + super().characters(self._prompted(item, request), request)

    def texts(self, item: TextOrTokens, request: RequestT) -> list[str]:
        return super().texts(self._prompted(item, request), request)

    def reads_offsets(self, request: RequestT) -> bool:
        return request.always_splits

    def read(
        self, item: TextOrTokens, request: RequestT, budget: RequestBudget, usual: Aggregate
    ) -> Reading:
        """Tokenize one input, in windows if needed. `usual` is the default aggregate."""
        tensorizer = self.tensorizer.cutting(request.truncation_side)
        tensorizer, prompt = tensorizer.with_prompt(request.prompt_for(self.manifest))
        room = tensorizer.room(1)
        text, given = (item, None) if isinstance(item, str) else ("", self._after(prompt, item))
        if not request.always_splits:
            row = tensorizer.fit(given or tensorizer.tokenize_to_cut(prompt + text, room))
            if is_read_at_once(request, tensorizer, fits=not row.truncated):
                return Reading(budget.take([row]), row.truncated)
        windowing = request.windowing(usual)
        tokens = given or budget.read(tensorizer.with_offsets(), prompt + text)
        windows = budget.listed(
            split(text, tokens, room, windowing.size, prompt, whole_sentences=True)
        )
        rows = budget.take_windows(tensorizer.join(window.tokens) for window in windows)
        return Reading.in_windows(windowing, rows, map(span_of, windows))

    def _prompted(self, item: TextOrTokens, request: RequestT) -> str:
        return request.prompt_for(self.manifest) + (item if isinstance(item, str) else "")

    def _after(self, prompt: str, tokens: Tokens) -> Tokens:
        """Prepend the prompt's tokens. `tokens` get dummy offsets that lie past the prompt."""
        following = Tokens(tokens.ids, np.full_like(tokens.offsets, len(prompt) + 1))
        return self.tensorizer.tokenize(prompt) + following
