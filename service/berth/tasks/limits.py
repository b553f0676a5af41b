"""Limits on the size of a request and its reply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated, TypeVar

from berth.errors import LimitExceededError, flag_of
from berth.options import setting
from berth.tokenization.batch import TokenBatch
from berth.tokenization.tensorizer import Tensorizer, TokenSequence
from berth.tokenization.tokenizer import Tokens

_MEBIBYTE = 1024 * 1024
# However short a window is, it takes about the memory of this many tokens.
_TOKENS_PER_WINDOW = 64
_USUAL_MOST_WINDOWS = 65_536

T = TypeVar("T")

_limit = partial(setting, "Limits", min=1)


@dataclass(frozen=True)
class RequestLimits:
    max_inputs: Annotated[int, _limit("The most inputs in a request.")] = 1024
    max_request_tokens: Annotated[
        int, _limit("The most tokens in a request, counting all its inputs and windows.")
    ] = 1024 * 4096
    max_top_k: Annotated[
        int, _limit("The most answers or candidates that a request may ask for.")
    ] = 100
    max_masks: Annotated[int, _limit("The most masks in a text.")] = 64
    max_labels: Annotated[int, _limit("The most labels in a zero-shot or entities request.")] = 256
    max_reply_bytes: Annotated[int, _limit("The most bytes in a reply.")] = 64 * _MEBIBYTE
    max_pending_reply_bytes: Annotated[int, _limit("The most bytes in all unsent replies.")] = (
        256 * _MEBIBYTE
    )

    @property
    def max_windows(self) -> int:
        return max(_USUAL_MOST_WINDOWS, self.max_request_tokens // _TOKENS_PER_WINDOW)

    def check_reply(self, size: int) -> None:
        if size > self.max_reply_bytes:
            raise LimitExceededError(
                f"the reply would be over the limit of {self.max_reply_bytes} bytes "
                "(--max-reply-bytes). Send fewer inputs, or ask for fewer results."
            )


# The limits protect a server's callers from each other, so a single caller needs none.
NO_LIMITS = RequestLimits(**dict.fromkeys(vars(RequestLimits()), 2**40))


class RequestBudget:
    """Checks one request against the limits while it is encoded, so that a refusal is cheap."""

    def __init__(self, limits: RequestLimits) -> None:
        self.limits = limits
        self.tokens = 0
        self.advice = ""
        """A sentence for the error message, on how this request could use fewer tokens."""
        self._candidates = self._reply_bytes = self._windows = 0

    @property
    def tokens_left(self) -> int:
        return self.limits.max_request_tokens - self.tokens

    def read(self, tensorizer: Tensorizer, text: str) -> Tokens:
        """Tokenize a whole text, or refuse it if it is over the request's remaining tokens."""
        tokens = tensorizer.tokenize(text, self.tokens_left)
        self.check_room(len(tokens))
        return tokens

    def check_room(self, count: int) -> None:
        """Refuse a text of `count` tokens that is needed whole, if the request has fewer left."""
        self._check_tokens(self.tokens + count)

    def take(self, rows: Iterable[TokenSequence]) -> list[TokenSequence]:
        """Count sequences against the token limit, as each is made."""
        taken = []
        for row in rows:
            self.tokens += len(row)
            self._check_tokens(self.tokens)
            taken.append(row)
        return taken

    def take_batch(self, batch: TokenBatch, inputs: Sequence[int]) -> None:
        """Like `take`. `inputs` has the index in the request of each sequence."""
        left = self.tokens_left
        self.tokens += len(batch.input_ids)
        if self.tokens_left < 0:
            first_over = int(batch.cu_seqlens.searchsorted(left, "right")) - 1
            self._check_tokens(self.tokens, inputs[first_over])

    def listed(self, windows: Iterable[T]) -> list[T]:
        """Collect one text's windows, and refuse more than `take_windows` would allow."""
        found = list(islice(windows, self.limits.max_windows + 2))
        self._check_windows(self._windows + len(found) - 1)
        return found

    def take_windows(self, rows: Iterable[TokenSequence]) -> list[TokenSequence]:
        """Like `take`, for the windows of one input, whose number is limited too."""
        taken: list[TokenSequence] = []
        for row in rows:
            self._check_windows(self._windows + len(taken))
            taken += self.take([row])
        self._windows += max(0, len(taken) - 1)
        return taken

    def reserve_candidates(self, count: int) -> None:
        """Count items of the reply against a limit.

        Masks, labels, windows and entities multiply, so the other limits would not bound a
        reply.
        """
        self._candidates += count
        if self._candidates > (limit := self.limits.max_inputs * self.limits.max_top_k):
            raise LimitExceededError(
                f"the reply would hold more than the limit of {limit} candidates "
                "(--max-inputs times --max-top-k). Send fewer inputs, or ask for fewer results."
            )

    def reserve_reply(self, size: int) -> None:
        """Count bytes against the reply limit, to refuse a huge result before it is made."""
        self._reply_bytes += size
        self.limits.check_reply(self._reply_bytes)

    def check(self, field: str, count: int, limit_name: str) -> None:
        if count > (limit := getattr(self.limits, limit_name)):
            flag = flag_of(limit_name)
            raise LimitExceededError(f"{count} is over the limit of {limit} ({flag})", field=field)

    def _check_tokens(self, count: int, index: int | None = None) -> None:
        if count > (limit := self.limits.max_request_tokens):
            raise LimitExceededError(
                f"the request needs more than the limit of {limit} tokens (--max-request-tokens). "
                f"Send less at a time.{self.advice}",
                index=index,
            )

    def _check_windows(self, count: int) -> None:
        if count > (limit := self.limits.max_windows):
            raise LimitExceededError(
                f"the request needs more than the limit of {limit} windows, which grows with "
                "--max-request-tokens. Send less at a time, or ask for a larger window."
            )
