"""Fair queueing between API keys: whose turn is next, and how long a key would wait for the others.

A key is known here by its name. Without a key file, every request has the name "".
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from berth.engine.batching import Batched, Cost, Queue, RequestT, Taken


class FairClock:
    """Start-time fair queueing: of the keys that wait, the one that has used least goes next.

    An idle key earns no credit. It rejoins at the virtual time at which the latest turn started,
    which puts it ahead of the key that had that turn.
    """

    def __init__(self) -> None:
        self.waiting: dict[str, int] = {}
        """Each waiting key, and the number of its latest turn, or 0 if it has had none yet."""
        self._used: defaultdict[str, float] = defaultdict(float)
        self._now = 0.0
        self._turns = 0

    def join(self, key: str) -> None:
        if key not in self.waiting:
            self._used[key], self.waiting[key] = max(self._used[key], self._now), 0

    def leave(self, key: str) -> None:
        del self.waiting[key]

    def start_turn(self) -> list[str]:
        """The keys that wait, starting with the one whose turn it is."""
        keys = list(self.waiting)
        if len(keys) > 1:
            keys.sort(key=self._rank)
        self._now = self._used[keys[0]]
        return keys

    @property
    def next_key(self) -> str:
        return min(self.waiting, key=self._rank)

    def _rank(self, key: str) -> tuple[float, int]:
        return self._used[key], self.waiting[key]

    def charge(self, key: str, amount: float) -> None:
        self._turns += 1
        self.waiting[key] = self._turns
        self._used[key] += amount

    def debt(self, key: str) -> float:
        """How much more a waiting key has used than the key whose turn it is."""
        return self._used[key] - self._now

    def others_get(self, key: str, amount: float, backlog_of: Callable[[str], float]) -> float:
        """How much of the other keys' backlogs is served while `key` is served `amount`."""
        end, total = max(self._used[key], self._now) + amount, 0.0
        for other in self.waiting:
            if other != key and (gap := end - self._used[other]) > 0:
                total += min(gap, backlog_of(other))
        return total


class Priced(Batched, Protocol):
    def seconds_for(self, work: float) -> float: ...


ModelT = TypeVar("ModelT", bound=Priced)


class FairQueue(Generic[ModelT, RequestT]):
    """A `Queue` for each key. Keys that wait get equal time on the cores, whatever they send."""

    def __init__(self) -> None:
        self._queues: defaultdict[str, Queue[ModelT, RequestT]] = defaultdict(Queue)
        self._clock = FairClock()
        self.rows = self.tokens = 0

    def add(
        self,
        key: str,
        model: ModelT,
        request: RequestT,
        indices: Sequence[int],
        costs: Sequence[Cost],
    ) -> None:
        queue = self._queues[key]
        before = queue.tokens
        queue.add(model, request, indices, costs)
        self.rows += len(costs)
        self.tokens += queue.tokens - before
        self._clock.join(key)

    def discard(self, key: str, model: ModelT, request: RequestT) -> None:
        if key in self._clock.waiting:
            queue = self._queues[key]
            rows, tokens = queue.rows, queue.tokens
            queue.discard(model, request)
            self._note_removal(key, rows, tokens)

    def take(self, free_cores: int = 1) -> tuple[ModelT, Taken[RequestT]]:
        """The next batch of the key whose turn it is."""
        keys = self._clock.start_turn()
        if len(keys) > 1:
            keys = self._sharing_a_batch(keys)
        queues = [self._queues[key] for key in keys]
        before = [(queue.rows, queue.tokens, queue.work) for queue in queues]
        model, batch = queues[0].take(free_cores, queues[1:], self.tokens)
        for key, queue, (rows, tokens, work) in zip(keys, queues, before, strict=True):
            if queue.rows < rows:
                self._clock.charge(key, model.seconds_for(work - queue.work))
                self._note_removal(key, rows, tokens)
        return model, batch

    @property
    def next_length(self) -> int:
        return self._queues[self._clock.next_key].next_length

    def rows_of(self, key: str) -> int:
        return queue.rows if (queue := self._queues.get(key)) else 0

    def seconds_ahead(self, key: str, model: ModelT, rows: int, work: int) -> float:
        """About how many seconds of other requests' work would run before a new request ends."""
        ahead = {m: m.seconds_for(queued) for m, queued in self._queues[key].work_ahead(rows)}
        same_model = ahead.pop(model, 0.0)
        # Models take turns, so another model delays this one by no more than this one's own work.
        turn = same_model + model.seconds_for(max(work, model.batch_limits.max_tokens))
        same_key = same_model + sum(min(seconds, turn) for seconds in ahead.values())
        amount = same_key + model.seconds_for(work)
        return same_key + self._clock.others_get(key, amount, self._backlog_of)

    def backlog(self) -> float:
        """The seconds that it would take one core to run all that waits."""
        return sum(map(self._backlog_of, self._clock.waiting))

    def _backlog_of(self, key: str) -> float:
        return sum([model.seconds_for(work) for model, work in self._queues[key].work_by_model()])

    def _sharing_a_batch(self, keys: list[str]) -> list[str]:
        """The first key, and the others whose whole queues are small and fit in its next batch.

        This lets many low-traffic keys fill a batch together, while a flooding key cannot make
        another key's batch slower.
        """
        first, sharing = self._queues[keys[0]], keys[:1]
        model = first.next_model
        limits = model.batch_limits
        rows, tokens = limits.max_rows - first.rows, limits.max_tokens - first.tokens
        # Cap the debt, or a key that often shares batches would starve when another key floods.
        most_debt = model.seconds_for(limits.max_tokens)
        for key in keys[1:]:
            if self._clock.debt(key) > most_debt:
                break
            queue = self._queues[key]
            fits = queue.rows <= rows and queue.tokens <= min(tokens, limits.minor_tokens)
            if fits and queue.holds_only(model):
                sharing.append(key)
                rows, tokens = rows - queue.rows, tokens - queue.tokens
        return sharing

    def _note_removal(self, key: str, rows_before: int, tokens_before: int) -> None:
        queue = self._queues[key]
        self.rows -= rows_before - queue.rows
        self.tokens -= tokens_before - queue.tokens
        if not queue.rows:
            self._clock.leave(key)
