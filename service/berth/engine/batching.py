"""The batching policy: which sequences run next, and on how many cores.

It is plain data, with no threads, clock or I/O.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice, repeat
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from berth.backends.base import Padding
from berth.repository.manifest import USUAL_ATTENTION_LENGTH
from berth.tokenization.batch import TokenBatch

# Splitting work between idle cores stops paying at about this size.
_SMALLEST_SHARE_TOKENS = 128
# How many requests are searched for rows to fill a batch with.
_LOOKAHEAD_REQUESTS = 256
# A batch of more tokens than this may run for many seconds.
_LONG_RUN_TOKENS = 1024


class Cost(NamedTuple):
    """What one sequence costs to run, including the padding that it would get alone."""

    masks: int
    length: int
    tokens: int
    """The length, times the number of runs that the sequence's masks need."""
    work: int
    """The tokens, plus the cost of attention expressed in tokens."""


@dataclass(frozen=True)
class BatchLimits:
    """What one batch of a model may hold."""

    max_rows: int
    max_tokens: int
    """The most tokens in a batch, counting computed padding. A longer sequence runs alone."""
    paddable: bool = True
    padding: Padding | None = None
    """The padding that the backend computes on, or None where padding costs only attention."""
    attention_length: int = USUAL_ATTENTION_LENGTH

    @property
    def fixed_rows(self) -> int | None:
        return self.padding.rows if self.padding else None

    @cached_property
    def minor_tokens(self) -> int:
        """How many tokens can join a small request's batch without delaying it much."""
        return min(self.max_tokens, max(_SMALLEST_SHARE_TOKENS, self.max_tokens // 4))

    def may_mix(self, shortest: int, longest: int) -> bool:
        """Whether two lengths may share a batch. Padding costs little until they lie far apart."""
        return longest <= (2 * shortest + 32 if self.paddable else shortest)

    def costs(self, batch: TokenBatch) -> list[Cost]:
        """The cost of each sequence. Sequences of one size share an object."""
        masks = repeat(0) if batch.cu_masks is None else batch.mask_counts.tolist()
        return list(map(self._cached_cost, batch.lengths.tolist(), masks))

    @cached_property
    def _cached_cost(self) -> Callable[[int, int], Cost]:
        return lru_cache(maxsize=4096)(self.cost)

    def cost(self, length: int, masks: int) -> Cost:
        tokens = length
        if padding := self.padding:
            length = next((bucket for bucket in padding.lengths if bucket >= length), length)
            tokens = length * (-(-masks // padding.masks) if padding.masks and masks else 1)
        return Cost(masks, length, tokens, tokens + tokens * length // self.attention_length)


class Batched(Hashable, Protocol):
    @property
    def batch_limits(self) -> BatchLimits: ...


ModelT = TypeVar("ModelT", bound=Batched)
RequestT = TypeVar("RequestT", bound=Hashable)
BatchT = TypeVar("BatchT", covariant=True)

Taken = dict[RequestT, list[int]]
"""A batch: for each request, the indices of its sequences that are in it."""


@dataclass(slots=True)
class _QueueEntry:
    """A request's sequences, in running order. Those before `start` have left the queue."""

    line: "_ModelQueue[Any]"
    indices: list[int]
    costs: list[Cost]
    tokens: int
    work: int
    start: int = 0

    def count(self, sign: int) -> None:
        """Adds this entry's remaining work to the queues' totals, or with `sign` -1 removes it."""
        line, rows = self.line, len(self.indices) - self.start
        line.queue.rows += sign * rows
        line.queue.tokens += sign * self.tokens
        line.queue.work += sign * self.work
        line.work += sign * self.work
        line.work_by_rows_left[rows] += sign * self.work
        if not line.work_by_rows_left[rows]:
            del line.work_by_rows_left[rows]


class _ModelQueue(Generic[RequestT]):
    """One model's requests, in the order of their turns."""

    def __init__(self, queue: "Queue[Any, RequestT]") -> None:
        self.queue, self.work = queue, 0
        self.requests: OrderedDict[RequestT, _QueueEntry] = OrderedDict()
        # Kept as a running total, since under overload admission reads it for every request.
        self.work_by_rows_left: Counter[int] = Counter()


class Queue(Generic[ModelT, RequestT]):
    """One API key's waiting sequences. Models take turns, and so do the requests of one model.

    A request that arrives while a batch runs goes ahead of that batch's model and requests.
    """

    def __init__(self) -> None:
        self._lines: OrderedDict[ModelT, _ModelQueue[RequestT]] = OrderedDict()
        self._last_served: list[RequestT] = []
        """The latest batch's unfinished requests. Their model is last in `_lines`."""
        self.rows = self.tokens = self.work = 0

    @property
    def next_model(self) -> ModelT:
        return next(iter(self._lines))

    @property
    def next_length(self) -> int:
        """The tokens in the sequence whose turn it is."""
        waiting = next(iter(self._lines[self.next_model].requests.values()))
        return waiting.costs[waiting.start].tokens

    def holds_only(self, model: ModelT) -> bool:
        return len(self._lines) == 1 and model in self._lines

    def add(
        self, model: ModelT, request: RequestT, indices: Sequence[int], costs: Sequence[Cost]
    ) -> None:
        """Queues some of a request's sequences. A request that already waits keeps its turn."""
        last_model = next(reversed(self._lines), model)
        line = self._lines.get(model) or self._lines.setdefault(model, _ModelQueue(self))
        if earlier := line.requests.get(request):
            earlier.count(-1)
            indices = [*earlier.indices[earlier.start :], *indices]
            costs = [*earlier.costs[earlier.start :], *costs]
        order = sorted(range(len(costs)), key=costs.__getitem__)
        _, _, tokens, work = zip(*costs, strict=True)
        waiting = _QueueEntry(
            line, [indices[i] for i in order], [costs[i] for i in order], sum(tokens), sum(work)
        )
        line.requests[request] = waiting
        waiting.count(+1)
        last_requests = self._lines[last_model].requests
        for served in self._last_served:
            if served in last_requests:
                last_requests.move_to_end(served)
                self._lines.move_to_end(last_model)

    def discard(self, model: ModelT, request: RequestT) -> None:
        """Drops the sequences that a request still has waiting, if any."""
        line = self._lines.get(model)
        if line and request in line.requests:
            line.requests.pop(request).count(-1)
            if not line.requests:
                del self._lines[model]
        if request in self._last_served:
            self._last_served.remove(request)

    def take(
        self, free_cores: int = 1, guests: Sequence[Self] = (), all_tokens: int = 0
    ) -> tuple[ModelT, Taken[RequestT]]:
        """The next batch: the sequence whose turn it is, and others of similar length.

        `guests` are other keys' queues for the same model, which may add to the batch.
        `all_tokens` is the number of tokens waiting in all keys' queues.
        """
        model, line = next(iter(self._lines.items()))
        limits = model.batch_limits
        share = max(_SMALLEST_SHARE_TOKENS, -(-(all_tokens or self.tokens) // free_cores))
        budget = refill_budget = limits.max_tokens

        served: dict[RequestT, tuple[_QueueEntry, int]] = {}
        turns = deque(islice(line.requests.items(), _LOOKAHEAD_REQUESTS))
        for guest in guests:
            turns.extend(guest._lines[model].requests.items())
        shortest = longest = turns[0][1].costs[turns[0][1].start]
        masks, tokens, rows = shortest.masks, 0, 0
        # Each mask costs an output as wide as the vocabulary. So a batch takes only sequences with
        # the same number of masks, and at most `max_rows` masks in all. A fixed-size batch is
        # filled regardless, since it computes its empty rows anyway.
        is_fixed = bool(limits.fixed_rows)
        max_rows = limits.max_rows if is_fixed else max(1, limits.max_rows // (masks or 1))
        while turns and rows < max_rows:
            request, waiting = turn = turns.popleft()
            cost = waiting.costs[waiting.start]
            low, high, total = min(shortest, cost), max(longest, cost), tokens + cost.tokens
            computed = (rows + 1) * high.tokens if limits.padding else total
            room = refill_budget if request in served else budget
            fits = is_fixed or (computed <= room and total <= share)
            if rows and not (
                fits and cost.masks == masks and limits.may_mix(low.length, high.length)
            ):
                continue
            shortest, longest, tokens, rows = low, high, total, rows + 1
            if request not in served:
                served[request] = waiting, waiting.start
                waiting.count(-1)
            waiting.start += 1
            waiting.tokens -= cost.tokens
            waiting.work -= cost.work
            if waiting.start < len(waiting.indices):
                waiting.line.requests.move_to_end(request)
                turns.append(turn)
            else:
                del waiting.line.requests[request]
                # A request that ends here should not wait for a large one to fill the batch.
                refill_budget = limits.minor_tokens

        batch = {r: own.indices[first : own.start] for r, (own, first) in served.items()}
        for queue in (self, *guests):
            queue._end_turn(model, batch)
        return model, batch

    def work_by_model(self) -> list[tuple[ModelT, int]]:
        return [(model, line.work) for model, line in self._lines.items()]

    def work_ahead(self, turns: float) -> Iterator[tuple[ModelT, float]]:
        """Estimates each model's work that runs while each of its requests gets `turns` turns."""
        for model, line in self._lines.items():
            by_rows = line.work_by_rows_left.items()
            yield model, sum(work * min(1, turns / rows) for rows, work in by_rows)

    def _end_turn(self, model: ModelT, batch: Taken[RequestT]) -> None:
        line = self._lines[model]
        self._last_served = [request for request in batch if request in line.requests]
        for request in self._last_served:
            line.requests[request].count(+1)
        if line.requests:
            self._lines.move_to_end(model)
        else:
            del self._lines[model]


class Batches(Protocol[BatchT]):
    """The interface that `Cores` needs from a queue."""

    rows: int
    tokens: int

    @property
    def next_length(self) -> int: ...

    def take(self, free_cores: int) -> BatchT: ...


class Cores:
    """Shares out the cores. Under load, each batch runs on one core.

    A batch that leaves little waiting runs intra-op parallel, on `intra_op` cores.
    """

    def __init__(self, total: int, intra_op: int) -> None:
        self.total = self.free = total
        self._intra_op, self._intra_op_running, self._lent = intra_op, False, 0

    def can_start(self, queue: Batches[object]) -> bool:
        """Whether a batch waits and a core is free for it.

        The core that a long run shares is for short sequences. A second long one would slow both.
        """
        if not (queue.rows and self.free):
            return False
        return not self._lent or queue.next_length <= _LONG_RUN_TOKENS

    def take(
        self, queue: Batches[tuple[ModelT, Taken[RequestT]]]
    ) -> tuple[ModelT, Taken[RequestT], int]:
        """The next batch, and the cores that it holds until they are released."""
        before = queue.tokens
        model, batch = queue.take(self.free)
        # On many cores, a few batches finish sooner one by one on all cores than side by side.
        little_waits = queue.tokens <= (before - queue.tokens) * (self._intra_op // 4)
        is_intra_op = little_waits and not self._intra_op_running and self.free >= self._intra_op
        cores = self._intra_op if is_intra_op else 1
        self._intra_op_running |= cores > 1
        self.free -= cores
        # A long run shares one of its cores, so that short requests need not wait for its end.
        if cores == self.total > 1 and before - queue.tokens > _LONG_RUN_TOKENS:
            self.free = self._lent = 1
        return model, batch, cores

    def release(self, cores: int) -> None:
        self.free += cores
        if cores > 1:
            self.free -= self._lent
            self._intra_op_running, self._lent = False, 0
