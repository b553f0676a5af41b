"""Which rows run next. Plain data in, a batch out: no threads, no clock, no I/O."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Generic, Protocol, TypeVar

# Splitting work between idle cores stops paying at about this size.
_SMALLEST_SHARE_TOKENS = 128
# How many requests are searched for rows to fill a batch with.
_LOOKAHEAD_REQUESTS = 256


@dataclass(frozen=True)
class BatchLimits:
    max_rows: int
    max_tokens: int
    """Not counting padding. A row that is longer runs alone."""
    paddable: bool = True

    def may_mix(self, shortest: int, longest: int) -> bool:
        """Padding costs only attention, which is slight until lengths lie far apart."""
        return longest <= (2 * shortest + 32 if self.paddable else shortest)


class Batched(Hashable, Protocol):
    @property
    def batch_limits(self) -> BatchLimits: ...


ModelT = TypeVar("ModelT", bound=Batched)
RowT = TypeVar("RowT", bound=Sized)


class Queue(Generic[ModelT, RowT]):
    """Models take turns, and so do the requests of one model."""

    def __init__(self, kind: Callable[[RowT], int] = lambda _: 0) -> None:
        """Only rows of one `kind` share a batch."""
        self._kind = kind
        self._waiting: OrderedDict[ModelT, OrderedDict[Hashable, deque[RowT]]] = OrderedDict()
        self.rows = 0
        self.tokens = 0

    @property
    def models(self) -> Iterable[ModelT]:
        """Those that have rows waiting."""
        return self._waiting.keys()

    def add(self, model: ModelT, request: Hashable, rows: Iterable[RowT]) -> None:
        by_length = deque(sorted(rows, key=lambda row: (self._kind(row), len(row))))
        self._waiting.setdefault(model, OrderedDict())[request] = by_length
        self._count(by_length, +1)

    def discard(self, model: ModelT, request: Hashable) -> None:
        """Drop the rows that a request still has waiting, if any."""
        requests = self._waiting.get(model)
        if requests is not None:
            self._count(requests.pop(request, ()), -1)
            if not requests:
                del self._waiting[model]

    def take(self, free_cores: int = 1) -> tuple[ModelT, list[RowT]]:
        """The row whose turn it is, and others of similar length, one from each request in turn."""
        model, requests = next(iter(self._waiting.items()))
        limits = model.batch_limits
        share = max(_SMALLEST_SHARE_TOKENS, -(-self.tokens // free_cores))
        budget = min(limits.max_tokens, share)

        batch: list[RowT] = []
        turns = deque(islice(requests.items(), _LOOKAHEAD_REQUESTS))
        first = turns[0][1][0]
        shortest = longest = len(first)
        kind = self._kind(first)
        while turns and len(batch) < limits.max_rows:
            request, rows = turns.popleft()
            length = len(rows[0])
            spread = min(shortest, length), max(longest, length)
            fits = length <= budget and limits.may_mix(*spread) and self._kind(rows[0]) == kind
            if batch and not fits:
                continue
            batch.append(rows.popleft())
            budget -= length
            shortest, longest = spread
            if rows:
                requests.move_to_end(request)
                turns.append((request, rows))
            else:
                del requests[request]

        self._count(batch, -1)
        if requests:
            self._waiting.move_to_end(model)
        else:
            del self._waiting[model]
        return model, batch

    def tokens_ahead(self, turns: int) -> Iterator[tuple[ModelT, int]]:
        """For each model, about how many tokens run while each of its requests has `turns`."""
        for model, requests in self._waiting.items():
            yield (
                model,
                sum(
                    min(turns, len(rows)) * len(rows[len(rows) // 2]) for rows in requests.values()
                ),
            )

    def _count(self, rows: Iterable[RowT], sign: int) -> None:
        for row in rows:
            self.rows += sign
            self.tokens += sign * len(row)
