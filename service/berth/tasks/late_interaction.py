"""How a multi-vector model, such as ColBERT, reads queries and documents, and scores the two."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from berth.errors import LimitExceededError
from berth.repository.manifest import Manifest
from berth.repository.prompts import prompt_of_type
from berth.tasks.limits import RequestBudget
from berth.tasks.logits import Logits
from berth.tasks.windowing import LongTextRequest, Reading, span_of, split
from berth.tokenization.tensorizer import SPECIAL, Tensorizer, TokenSequence
from berth.tokenization.tokenizer import Tokens

InputType = Literal["query", "document"]


class SideReader:
    """Tokenizes queries or documents, with that side's marker, length and skipped tokens."""

    def __init__(self, manifest: Manifest, input_type: InputType) -> None:
        settings, is_query = manifest.late_interaction, input_type == "query"
        assert settings
        side = settings.query if is_query else settings.document
        self.prompt = prompt_of_type(input_type, manifest.all_prompts) or ""
        self._expansion = settings.expansion if is_query else None
        self._cut_length = min(side.length, manifest.limits.max_length)
        # A query is not split at its usual length, such as 32: its last few words would get a
        # window of their own, and weigh as much as all the others.
        self._whole_length = manifest.limits.max_length if is_query else self._cut_length
        self._is_kept = np.ones(max(side.skipped_ids, default=-1) + 2, bool)
        """By token id. The last entry stands for every higher id."""
        self._is_kept[side.skipped_ids] = False

    def read(
        self,
        tensorizer: Tensorizer,
        text: str,
        request: LongTextRequest,
        budget: RequestBudget,
        *,
        most_tokens: int | None = None,
        most_windows: int | None = None,
    ) -> Reading:
        """The sequences of one text. `most_tokens` and `most_windows` bound how much is read."""
        tensorizer, prompt = tensorizer.cutting(request.truncation_side), self.prompt
        marker_count = len(tensorizer.tokenize(prompt)) if prompt else 0
        length = self._whole_length if request.overflow != "truncate" else self._cut_length
        room = tensorizer.room(1, length)
        if room <= marker_count:
            raise LimitExceededError(f"the prompt's {marker_count} tokens leave no room for a text")

        def kept(tensorizer: Tensorizer, count: int) -> tuple[Tokens, bool]:
            """The marker and at most `count` tokens of the text, and whether those are all.

            Whichever end of the text is lost, the marker stays.
            """
            tokens = tensorizer.tokenize_to_cut(prompt + text, marker_count + count)
            if len(tokens) <= marker_count + count:
                return tokens, True
            if not tensorizer.keeps_end:
                return tokens[: marker_count + count], False
            return tensorizer.tokenize(prompt) + tokens[-count:], False

        text_room = room - marker_count
        if not request.always_splits:
            is_bounded = most_tokens is not None and most_tokens <= text_room
            tokens, is_whole = kept(tensorizer, min(text_room, most_tokens or text_room))
            if is_whole or is_bounded or not request.is_windowed:
                row = self._expanded(tensorizer.join(tokens))
                row.truncated = not is_whole
                return Reading(budget.take([row]), row.truncated)
        windowing = request.windowing("max")
        # One more than the request has left, so that a text over that limit is refused.
        bounds = budget.tokens_left + 1, most_tokens, most_windows and most_windows * text_room
        tokens, is_whole = kept(tensorizer.with_offsets(), min(filter(None, bounds)))
        every = budget.listed(
            split(text, tokens, room, windowing.size, prompt, whole_sentences=True)
        )
        windows = tensorizer.cut(every, most_windows if windowing.size else None)
        rows = budget.take_windows(self._expanded(tensorizer.join(w.tokens)) for w in windows)
        truncated = not is_whole or len(windows) < len(every)
        return Reading.in_windows(windowing, rows, map(span_of, windows), truncated=truncated)

    def refuse_if_cut(self, reading: Reading, request: LongTextRequest) -> None:
        if reading.truncated and request.overflow == "error":
            raise LimitExceededError(
                f"longer than the model's limit of {self._whole_length} tokens, or the request's "
                'own limits. Set overflow to "window" or "truncate".'
            )

    def count_vectors(self, rows: Iterable[TokenSequence]) -> int:
        return sum(int(self._is_kept.take(row.ids, mode="clip").sum()) for row in rows)

    def vectors(self, rows: Sequence[TokenSequence], outputs: Sequence[Logits]) -> list[Logits]:
        """For each sequence, a copy of the outputs of the tokens that are not skipped."""
        both = zip(rows, outputs, strict=True)
        return [output[self._is_kept.take(row.ids, mode="clip")] for row, output in both]

    def _expanded(self, row: TokenSequence) -> TokenSequence:
        """Apply query expansion: pad a short query. Only the padding may get token type 1."""
        expansion, types = self._expansion, np.zeros_like(row.ids)
        if not expansion or (count := expansion.length - len(row)) <= 0:
            return TokenSequence(row.ids, types, row.offsets, row.sources)
        return TokenSequence(
            np.append(row.ids, np.full(count, expansion.token_id)),
            np.append(types, np.full(count, int(not expansion.attended))),
            np.vstack([row.offsets, np.zeros((count, 2), np.int64)]),
            np.append(row.sources, np.full(count, SPECIAL)),
        )


def best_matches(query: Logits, document: Logits) -> Logits:
    """For each query vector, its highest dot product with a document's. MaxSim is their sum."""
    if not len(document):  # Every token was skipped.
        return np.zeros(len(query), np.float32)
    matches: Logits = (document @ query.T).max(axis=0)
    return matches
