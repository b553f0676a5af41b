"""Which rows run next, and on how many cores. Plain data: no threads, no clock, no I/O."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, Protocol, TypeVar

from berth.backends.base import Padding
from berth.repository.manifest import USUAL_ATTENTION_LENGTH

# Splitting work between idle cores stops paying at about this size.
_SMALLEST_SHARE_TOKENS = 128
# How many requests are searched for rows to fill a batch with.
_LOOKAHEAD_REQUESTS = 256
# A batch of more tokens than this may run for many seconds.
_LONG_RUN_TOKENS = 1024


class RowSize(NamedTuple):
    """What a row costs beside no longer neighbour, with the padding that is paid for."""

    masks: int
    length: int
    tokens: int
    """Its length, times the runs that its masks take."""
    work: int
    """Its tokens, plus as many as would cost what its attention does."""


@dataclass(frozen=True)
class BatchLimits:
    max_rows: int
    max_tokens: int
    """Counting the padding that is paid for. A row that is longer runs alone."""
    paddable: bool = True
    padding: Padding | None = None
    """None where padding costs only attention."""
    attention_length: int = USUAL_ATTENTION_LENGTH

    @property
    def fixed_rows(self) -> int | None:
        return self.padding.rows if self.padding else None

    def may_mix(self, shortest: int, longest: int) -> bool:
        """Attention on padding is slight until lengths lie far apart."""
        return longest <= (2 * shortest + 32 if self.paddable else shortest)

    def size(self, length: int, masks: int) -> RowSize:
        tokens = length
        if padding := self.padding:
            length = next((bucket for bucket in padding.lengths if bucket >= length), length)
            tokens = length * (-(-masks // padding.masks) if padding.masks and masks else 1)
        return RowSize(masks, length, tokens, tokens + tokens * length // self.attention_length)


class Batched(Hashable, Protocol):
    @property
    def batch_limits(self) -> BatchLimits: ...


class Measured(Protocol):
    @property
    def size(self) -> RowSize: ...


ModelT = TypeVar("ModelT", bound=Batched)
RowT = TypeVar("RowT", bound=Measured)


@dataclass(slots=True)
class _Waiting(Generic[RowT]):
    rows: deque[RowT]
    tokens: int
    work: int


class _Line(Generic[RowT]):
    """One model's requests, in the order of their turns."""

    def __init__(self) -> None:
        self.requests: OrderedDict[Hashable, _Waiting[RowT]] = OrderedDict()
        # Admission reads this on every request of an overload, so it is kept and not searched for.
        self.work_by_rows_left: Counter[int] = Counter()


class Queue(Generic[ModelT, RowT]):
    """Models take turns, and so do the requests of one model.

    What arrives while a batch runs goes ahead of that batch's model and requests.
    """

    def __init__(self) -> None:
        self._lines: OrderedDict[ModelT, _Line[RowT]] = OrderedDict()
        self._last_served: list[Hashable] = []
        """The requests in the latest batch that have rows left. Their model's line is the last."""
        self.rows = 0
        self.tokens = 0

    def add(self, model: ModelT, request: Hashable, rows: Iterable[RowT]) -> None:
        """A request that is already waiting keeps its turn, with these rows as well."""
        last_model = next(reversed(self._lines), model)
        line = self._lines.get(model) or self._lines.setdefault(model, _Line())
        if earlier := line.requests.get(request):
            self._count(line, earlier, -1)
            rows = [*earlier.rows, *rows]
        waiting = _Waiting(deque(sorted(rows, key=lambda row: row.size)), 0, 0)
        for row in waiting.rows:
            waiting.tokens += row.size.tokens
            waiting.work += row.size.work
        line.requests[request] = waiting
        self._count(line, waiting, +1)
        last_requests = self._lines[last_model].requests
        for served in self._last_served:
            if served in last_requests:
                last_requests.move_to_end(served)
                self._lines.move_to_end(last_model)

    def discard(self, model: ModelT, request: Hashable) -> None:
        """Drop the rows that a request still has waiting, if any."""
        line = self._lines.get(model)
        if line and request in line.requests:
            self._count(line, line.requests.pop(request), -1)
            if not line.requests:
                del self._lines[model]
        if request in self._last_served:
            self._last_served.remove(request)

    def take(self, free_cores: int = 1) -> tuple[ModelT, list[RowT]]:
        """The row whose turn it is, and others of similar length, one from each request in turn."""
        model, line = next(iter(self._lines.items()))
        limits = model.batch_limits
        share = max(_SMALLEST_SHARE_TOKENS, -(-self.tokens // free_cores))
        budget = refill_budget = limits.max_tokens

        batch: list[RowT] = []
        served: dict[Hashable, None] = {}
        turns = deque(islice(line.requests.items(), _LOOKAHEAD_REQUESTS))
        shortest = longest = turns[0][1].rows[0].size
        masks, tokens = shortest.masks, 0
        # Each mask costs an output as wide as the vocabulary. So only rows with equally many share
        # a batch, which holds no more masks than it may rows. But a fixed batch computes its spare
        # rows anyway, so nothing is saved by leaving one empty.
        is_fixed = bool(limits.fixed_rows)
        max_rows = limits.max_rows if is_fixed else max(1, limits.max_rows // (masks or 1))
        while turns and len(batch) < max_rows:
            request, waiting = turns.popleft()
            size = waiting.rows[0].size
            low, high, total = min(shortest, size), max(longest, size), tokens + size.tokens
            computed = (len(batch) + 1) * high.tokens if limits.padding else total
            room = refill_budget if request in served else budget
            fits = is_fixed or (computed <= room and total <= share)
            if batch and not (
                fits and size.masks == masks and limits.may_mix(low.length, high.length)
            ):
                continue
            shortest, longest, tokens = low, high, total
            self._count(line, waiting, -1)
            batch.append(waiting.rows.popleft())
            waiting.tokens -= size.tokens
            waiting.work -= size.work
            if waiting.rows:
                self._count(line, waiting, +1)
                served[request] = None
                line.requests.move_to_end(request)
                turns.append((request, waiting))
            else:
                del line.requests[request]
                served.pop(request, None)
                # A request that ends here should not wait for a large one to fill the batch.
                refill_budget = min(budget, max(_SMALLEST_SHARE_TOKENS, budget // 4))

        self._last_served = list(served)
        if line.requests:
            self._lines.move_to_end(model)
        else:
            del self._lines[model]
        return model, batch

    def work_ahead(self, turns: float) -> Iterator[tuple[ModelT, float]]:
        """For each model, about how much work is done while each of its requests has `turns`."""
        for model, line in self._lines.items():
            by_rows = line.work_by_rows_left.items()
            yield model, sum(work * min(1, turns / rows) for rows, work in by_rows)

    def _count(self, line: _Line[RowT], waiting: _Waiting[RowT], sign: int) -> None:
        rows = len(waiting.rows)
        self.rows += sign * rows
        self.tokens += sign * waiting.tokens
        line.work_by_rows_left[rows] += sign * waiting.work
        if not line.work_by_rows_left[rows]:
            del line.work_by_rows_left[rows]


class Cores:
    """Under load each batch runs on one core. One that leaves little waiting runs on `wide`."""

    def __init__(self, total: int, wide: int) -> None:
        self.total = self.free = total
        self._wide, self._wide_running, self._lent = wide, False, 0

    def take(self, queue: Queue[ModelT, RowT]) -> tuple[ModelT, list[RowT], int]:
        """The next batch, and the cores that it holds until they are released."""
        before = queue.tokens
        model, batch = queue.take(self.free)
        # On many cores, a few batches end sooner one after another wide than side by side.
        little_waits = queue.tokens <= (before - queue.tokens) * (self._wide // 4)
        is_wide = little_waits and not self._wide_running and self.free >= self._wide
        cores = self._wide if is_wide else 1
        self._wide_running |= cores > 1
        self.free -= cores
        # A long run shares one of its cores, so that short requests need not wait for its end.
        if cores == self.total > 1 and before - queue.tokens > _LONG_RUN_TOKENS:
            self.free = self._lent = 1
        return model, batch, cores

    def release(self, cores: int) -> None:
        self.free += cores
        if cores > 1:
            self.free -= self._lent
            self._wide_running, self._lent = False, 0
