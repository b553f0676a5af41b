"""A tensorizer for models that read their inputs inside a chat template, as Qwen3-Reranker does."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from berth.errors import InvalidRequestError, LimitExceededError
from berth.tokenization.tensorizer import SPECIAL, Tensorizer, TokenSequence, share_room
from berth.tokenization.tokenizer import Tokens

# A text's first and last tokens may split in another way beside the template's.
_SEAM_TOKENS = 3

Template = Sequence[str | tuple[int, bool]]
"""A list of fixed texts and slots. A slot is an input's index, and whether to strip that input."""


class ChatTensorizer(Tensorizer):
    """Tokenizes the filled template as one text, as the model was trained.

    Truncation takes only the inputs' tokens, so every row and every window has the whole template.
    """

    encodes_batches = False

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: Template,
        prompted_chat: Template | None = None,
        **options: Any,
    ) -> None:
        """In `prompted_chat`, slot 1 is for a request's prompt."""
        super().__init__(tokenizer, **options)
        self._prompted_chat = prompted_chat
        self._use(chat)

    def _use(self, chat: Template) -> None:
        self._chat = chat
        self._overhead = len(super().tokenize("".join(p for p in chat if isinstance(p, str))))

    def with_prompt(self, prompt: str) -> tuple[Tensorizer, str]:
        if not prompt:
            return self, ""
        if self._prompted_chat is None:
            raise InvalidRequestError("the model's chat template has no place for a prompt")
        prompted = copy(self)
        prompted._use(
            [
                part if isinstance(part, str) or part[0] == 0 else _filled(part, prompt)
                for part in self._prompted_chat
            ]
        )
        if prompted.room(1) < 1:
            raise LimitExceededError("the prompt leaves no room for the text")
        return prompted, ""

    def tokenize(self, text: str, limit: int | None = None) -> Tokens:
        return _with_text(super().tokenize(text, limit), text, limit)

    def tokenize_to_cut(self, text: str, limit: int) -> Tokens:
        limit = max(limit, self.max_length)  # `fit` may keep more than `room` promises.
        return _with_text(super().tokenize_to_cut(text, limit), text, limit)

    def room(self, text_count: int, length: int | None = None) -> int:
        return (length or self.max_length) - self._overhead - text_count * _SEAM_TOKENS

    def fit(self, *texts: Tokens) -> TokenSequence:
        kept = [self.cut(tokens, self.max_length) for tokens in texts]
        row = self.join(*kept)
        row.truncated |= sum(map(len, kept)) < sum(map(len, texts))
        return row

    def join(self, *texts: Tokens) -> TokenSequence:
        strings = [self._text_of(tokens) for tokens in texts]
        row = self._whole(strings)
        if len(row) <= self.max_length:
            return row
        if not self._keeps_end:
            # A text's last token may also hold the template's next characters. So each text that
            # will be cut gets a spare word, which takes that place and is cut off again.
            losing = set(row.sources[~self._within_limit(row.sources)].tolist())
            row = self._whole([text + " a" * (i in losing) for i, text in enumerate(strings)])
        kept = self._within_limit(row.sources)
        parts = row.ids, row.token_type_ids, row.offsets, row.sources
        ids, types, offsets, sources = (part[kept] for part in parts)
        return TokenSequence(ids, types, offsets, sources, truncated=True)

    def _whole(self, texts: list[str]) -> TokenSequence:
        rendered, spans = self._render(texts)
        tokens = super().tokenize(rendered)
        starts, ends = tokens.offsets.T
        offsets, sources = np.zeros_like(tokens.offsets), np.full(len(tokens), SPECIAL)
        for source, (start, end) in spans.items():
            # A token of spaces may have an empty span, at its own end.
            own = (ends > start) & ((starts < end) | (ends == end)) & (start < end)
            sources[own], offsets[own] = source, tokens.offsets[own].clip(start, end) - start
        return TokenSequence(tokens.ids, np.zeros_like(tokens.ids), offsets, sources)

    def _text_of(self, tokens: Tokens) -> str:
        if tokens.text is not None:
            return tokens.text
        text: str = self.tokenizer.decode(tokens.ids.tolist(), skip_special_tokens=False)
        return text

    def _render(self, texts: list[str]) -> tuple[str, dict[int, tuple[int, int]]]:
        """The filled template, and where each text lies. A pair's second text may be left out."""
        slots = sum(not isinstance(part, str) for part in self._chat)
        texts = [" ".join(texts)] if slots == 1 else [*texts, ""]
        rendered, spans = "", {}
        for part in self._chat:
            piece = part if isinstance(part, str) else _filled(part, texts[part[0]])
            if not isinstance(part, str):
                spans[part[0]] = len(rendered), len(rendered) + len(piece)
            rendered += piece
        return rendered, spans

    def _within_limit(self, sources: np.ndarray) -> np.ndarray:
        """Which tokens to keep. A pair is truncated on its longer side."""
        kept: np.ndarray = sources == SPECIAL
        first, second = (np.flatnonzero(sources == source).tolist() for source in (0, 1))
        lengths = share_room(len(first), len(second), self.max_length - int(kept.sum()))
        for positions, length in zip((first, second), lengths, strict=True):
            kept[self.cut(positions, length)] = True
        return kept


def _filled(slot: tuple[int, bool], text: str) -> str:
    return text.strip() if slot[1] else text


def _with_text(tokens: Tokens, text: str, limit: int | None) -> Tokens:
    return tokens if limit is not None and len(tokens) > limit else replace(tokens, text=text)
