"""Which on-demand models are in memory, within a budget. The least recently used goes first."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from berth.backends.memory import release_free_memory
from berth.engine.entry import Entry
from berth.engine.metrics import Metrics
from berth.engine.model import LoadedModel

logger = logging.getLogger(__name__)

# Models that are never idle must not keep another out for good.
_PATIENCE_SECONDS = 1.0


class NoRoomError(Exception):
    """Not now, and through no fault of the model's."""


@dataclass(eq=False)
class Resident:
    entry: Entry
    evicts: bool = False
    """Whether anyone needs it enough to unload another for it."""
    users: int = 0
    last_used: float = 0.0
    size: int = 0
    """In the budget's unit. It is more while it loads."""
    model: LoadedModel | None = None
    refusal: str = ""
    settled: Future[None] = field(default_factory=Future)


class Residents:
    def __init__(self, budget: int, metrics: Metrics) -> None:
        self._budget, self._metrics = budget, metrics
        self._open: dict[Entry, Resident] = {}
        """Those that a request may join."""
        self._all: set[Resident] = set()
        self._changed = threading.Condition()
        self._turn = threading.Lock()  # Or small models would keep taking a large one's room.
        self._closed = False

    @property
    def size(self) -> int:
        with self._changed:
            return sum(resident.size for resident in self._all)

    def model_of(self, entry: Entry) -> LoadedModel | None:
        return resident.model if (resident := self._open.get(entry)) else None

    def join(self, entry: Entry, *, evicts: bool) -> tuple[Resident, bool]:
        """With whether it is new, and so for the caller to load."""
        with self._changed:
            if is_new := entry not in self._open:
                self._open[entry] = resident = Resident(entry)
                resident.settled.set_running_or_notify_cancel()  # No one waiter may cancel it.
                self._all.add(resident)
            resident = self._open[entry]
            resident.users += 1
            resident.evicts |= evicts
            return resident, is_new

    def leave(self, resident: Resident) -> None:
        with self._changed:
            resident.users -= 1
            resident.last_used = time.monotonic()
            if not resident.users:
                self._changed.notify_all()

    def reserve(self, resident: Resident, size: int) -> None:
        """Returns once there is room, which it makes by unloading others."""
        with self._turn:
            while victim := self._claim_or_choose(resident, size):
                self._unload(victim, f"to make room for {resident.entry.reference}")

    def _claim_or_choose(self, resident: Resident, size: int) -> Resident | None:
        impatient_at = time.monotonic() + _PATIENCE_SECONDS
        with self._changed:
            while self.size + size > self._budget:
                if self._closed or not (resident.users and resident.evicts):
                    self._drop(resident)  # Before another request can join it.
                    raise NoRoomError("there is no room for it")
                loaded = sorted((r for r in self._all if r.model), key=lambda r: r.last_used)
                if idle := [other for other in loaded if not other.users]:
                    # One that was closed to requests is of no use any more.
                    victim = min(idle, key=lambda other: self._open.get(other.entry) is other)
                    self._close(victim)
                    return victim
                if time.monotonic() >= impatient_at:
                    impatient_at = time.monotonic() + _PATIENCE_SECONDS
                    if busy := [other for other in loaded if self._open.get(other.entry) is other]:
                        self._close(busy[0])  # Its next requests wait for it to load again.
                self._changed.wait(impatient_at - time.monotonic())
            resident.size = size
            return None

    def settle(self, resident: Resident, model: LoadedModel, size: int) -> None:
        with self._changed:
            resident.model, resident.size, resident.last_used = model, size, time.monotonic()
            self._changed.notify_all()
        resident.settled.set_result(None)

    def refuse(self, resident: Resident, cause: str) -> None:
        resident.refusal = cause
        self._drop(resident)
        resident.settled.set_result(None)

    def unload_idle(self, is_unwanted: Callable[[Resident], bool]) -> None:
        with self._changed:
            idle = [resident for resident in self._all if resident.model and not resident.users]
            victims = [r for r in idle if self._open.get(r.entry) is not r or is_unwanted(r)]
            for victim in victims:
                self._close(victim)
        for victim in victims:
            self._unload(victim, "as it is idle")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _unload(self, resident: Resident, why: str) -> None:
        """Its bytes count until they are really free."""
        with self._changed:
            model, resident.model = resident.model, None
        if model:
            freed = weakref.ref(model)
            del model
            if freed():
                gc.collect()  # The traceback of a failed request may still hold it.
            release_free_memory()
            self._drop(resident)
            self._metrics.count_unload(resident.entry.reference)
            logger.info("Unloaded %s, %s", resident.entry.reference, why)

    def _close(self, resident: Resident) -> None:
        if self._open.get(resident.entry) is resident:
            del self._open[resident.entry]

    def _drop(self, resident: Resident) -> None:
        with self._changed:
            self._close(resident)
            self._all.discard(resident)
            self._changed.notify_all()
