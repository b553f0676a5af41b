"""A limit on the bytes that all requests hold together.

The queue is bounded in time, which does not bound this: a large body or reply may be little work.
"""

import threading
from collections.abc import Callable

from berth.engine.peers import Tally
from berth.errors import OverloadedError

SMALL_BYTES = 16 * 1024
"""Large requests must not crowd these out, so they are bounded only by their number."""


class PendingBytes:
    def __init__(
        self, what: str, limit: int, flag: str, check_size: Callable[[int], None], tally: Tally
    ) -> None:
        """`check_size` raises for a size that is too large by itself."""
        self._refusal = f"{what} hold the limit of {limit} bytes ({flag}). Try again later."
        self._limit, self._check_size, self._tally = limit, check_size, tally
        self._lock = threading.Lock()
        self.total = 0
        """In this worker."""

    def open(self) -> "Share":
        return Share(self)


class Share:
    """One request's bytes, counted until it is closed. Any thread may add to it."""

    def __init__(self, pending: PendingBytes) -> None:
        self._pending = pending
        self._size = self._counted = 0
        self._closed = False

    def add(self, count: int) -> None:
        """A request that is alone always passes, or a low limit would refuse it for ever."""
        pending = self._pending
        with pending._lock:
            self._size += count
            pending._check_size(self._size)
            if self._size > SMALL_BYTES and not self._closed:
                others = pending._tally.others + pending.total - self._counted
                if others and others + self._size > pending._limit:
                    raise OverloadedError(pending._refusal, retry_after=1)
                self._count(self._size)

    def close(self) -> None:
        with self._pending._lock:
            self._count(0)
            self._closed = True

    def _count(self, size: int) -> None:
        self._pending.total += size - self._counted
        self._pending._tally.publish(self._pending.total)
        self._counted = size
