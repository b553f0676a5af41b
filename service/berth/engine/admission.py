"""Admission control: refuses a request that would wait too long, or hold too much memory.

The tokenizer threads and the scheduler's queue are bounded by the expected wait. Bodies and replies
are bounded in bytes, since a large one may be little work. API keys share each of them fairly.
"""

import asyncio
import math
import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from berth.engine.fairness import FairClock
from berth.engine.peers import SharedCounter
from berth.errors import OverloadedError

T = TypeVar("T")

SMALL_BYTES = 16 * 1024
"""Bodies and replies up to this size are not counted, so large ones cannot starve them."""

# Requests of each size have threads of their own, so that none waits for a much larger one.
_LANE_CHARACTERS = (16_000, 128_000, 1_000_000, math.inf)
_FIRST_SECONDS_PER_CHARACTER = 1e-6
# The speed estimate is a moving average over about this many requests.
_SPEED_MEMORY_REQUESTS = 4
# A key may hold this many times the bytes that it leaves free: alone, three quarters of the limit.
_HELD_PER_FREE_BYTE = 3


def check_wait(wait: float, max_wait: float, timeout: float) -> None:
    """Raises `OverloadedError` if an expected wait is too long for a request with this timeout."""
    # Allow only half the timeout, or an admitted request would expire just as it ran.
    limit = min(max_wait, timeout / 2)
    if wait > limit:
        whose = "--max-queue-wait" if limit == max_wait else "half of its timeout"
        raise OverloadedError(
            f"the expected wait, {wait:.1f} s, is over the limit of {limit:g} s ({whose}). "
            "Try again later.",
            retry_after=math.ceil(wait - limit),
        )


class _Call(NamedTuple):
    tokenize: Callable[[], Any]
    characters: int
    future: Future[Any]


class _Lane:
    """The threads for one size of request. A thread that comes free serves the keys in turn."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(threads, "berth-tokenizer")
        self.seconds_per_character = _FIRST_SECONDS_PER_CHARACTER
        # The requests that wait or run. Only the event loop changes these counts.
        self._requests = self._characters = 0
        self._characters_of: Counter[str] = Counter()
        self._lock, self._clock = threading.Lock(), FairClock()
        self._calls: defaultdict[str, deque[_Call]] = defaultdict(deque)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for calls in self._calls.values():
            for call in calls:
                call.future.cancel()

    def backlog(self) -> float:
        return self._seconds_for(self._characters)

    def wait(self, key_name: str, characters: int) -> float:
        """About how long a key's new request would wait for a thread."""
        own = self._characters_of[key_name]
        with self._lock:
            others = self._clock.others_get(
                key_name, own + characters, self._characters_of.__getitem__
            )
        return self._seconds_for(own + others)

    async def run(self, tokenize: Callable[[], T], characters: int, key_name: str) -> T:
        future: Future[T] = Future()
        with self._lock:
            self._calls[key_name].append(_Call(tokenize, characters, future))
            self._clock.join(key_name)
        self._pool.submit(self._run_next)
        self._count(key_name, characters, +1)
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._count(key_name, characters, -1)

    def _run_next(self) -> None:
        with self._lock:
            key_name = self._clock.start_turn()[0]
            tokenize, characters, future = self._calls[key_name].popleft()
            if is_wanted := future.set_running_or_notify_cancel():
                self._clock.charge(key_name, characters)
            if not self._calls[key_name]:
                self._clock.leave(key_name)
        if not is_wanted:
            return
        started = time.perf_counter()
        try:
            result = tokenize()
        except BaseException as error:
            future.set_exception(error)
            del future  # Break the reference cycle through the error's traceback.
            return
        speed = (time.perf_counter() - started) / characters
        self.seconds_per_character += (speed - self.seconds_per_character) / _SPEED_MEMORY_REQUESTS
        future.set_result(result)

    def _count(self, key_name: str, characters: int, sign: int) -> None:
        self._requests += sign
        self._characters += sign * characters
        self._characters_of[key_name] += sign * characters

    def _seconds_for(self, characters: float) -> float:
        if self._requests < self.threads:
            return 0.0
        return characters * self.seconds_per_character / self.threads


class TokenizerThreads:
    """Tokenizes beside the event loop, in a lane for each size of request."""

    def __init__(self, threads: int, max_wait: float) -> None:
        # Few threads for large requests, so that few are in memory at once.
        counts = (threads, -(-threads // 2), -(-threads // 4), -(-threads // 4))
        self._lanes, self._max_wait = list(map(_Lane, counts)), max_wait

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()

    def backlog(self) -> float:
        """The longest that a request would wait now, in seconds."""
        return max(lane.backlog() for lane in self._lanes)

    async def run(
        self, tokenize: Callable[[], T], characters: int, timeout: float, key_name: str
    ) -> T:
        """Calls `tokenize` on a thread. Raises `OverloadedError` if it would wait too long."""
        lane = self._lanes[bisect_left(_LANE_CHARACTERS, characters)]
        check_wait(lane.wait(key_name, characters), self._max_wait, timeout)
        return await lane.run(tokenize, characters, key_name)


class PendingBytes:
    """A limit on the bytes that all requests hold together, across all workers.

    Bytes that are held cannot be taken back, so each named API key must leave some free for the
    others.
    `check_size` raises for a size that is too large by itself.
    """

    def __init__(
        self,
        what: str,
        limit: int,
        flag: str,
        check_size: Callable[[int], None],
        counter: SharedCounter,
    ) -> None:
        self._what, self._flag = what, flag
        self._limit, self._check_size, self._counter = limit, check_size, counter
        self._lock = threading.Lock()
        self.total = 0
        """The bytes held in this worker."""

        self._held_by: Counter[str] = Counter()

    def open(self, key_name: str) -> "Share":
        return Share(self, key_name)

    def _check_room(self, key_name: str, counted: int, size: int) -> None:
        """Raises unless a request that holds `counted` bytes may hold `size`."""
        others = self._counter.others + self.total - counted
        free = self._limit - others - size
        # A worker sees only its own share of a key's bytes, and assumes other workers hold as many.
        same_key = (self._held_by[key_name] - counted) * len(self._counter.parts)
        if others and free < 0:
            cause = f"{self._what} have reached the limit"
        elif key_name and same_key and same_key + size > _HELD_PER_FREE_BYTE * free:
            cause = f"this API key's {self._what} hold its share of the limit"
        else:
            return
        refusal = f"{cause} of {self._limit} bytes ({self._flag}). Try again later."
        raise OverloadedError(refusal, retry_after=1)


class Share:
    """One request's bytes, counted until it is closed. Any thread may add to it."""

    def __init__(self, pending: PendingBytes, key_name: str) -> None:
        self._pending, self._key_name = pending, key_name
        self._size = self._counted = 0
        self._closed = False

    def add(self, count: int) -> None:
        """Counts more bytes, and raises if they do not fit.

        A request that is alone may exceed the shared limit, or a low limit would always refuse it.
        """
        pending = self._pending
        with pending._lock:
            self._size += count
            pending._check_size(self._size)
            if self._size > SMALL_BYTES and not self._closed:
                pending._check_room(self._key_name, self._counted, self._size)
                self._count(self._size)

    def close(self) -> None:
        with self._pending._lock:
            if self._counted:
                self._count(0)
            self._closed = True

    def _count(self, size: int) -> None:
        self._pending.total += size - self._counted
        self._pending._held_by[self._key_name] += size - self._counted
        self._pending._counter.publish(self._pending.total)
        self._counted = size
