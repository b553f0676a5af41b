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
        self._waiting: list[Resident] = []
        """For room."""
        self._displaced: set[Entry] = set()
        """Those that were closed to requests for the first of them."""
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
        with self._changed:
            self._waiting.append(resident)
            try:
                victims = self._await_room(resident, size)
            finally:
                if self._waiting[0] is resident:
                    self._displaced.clear()
                self._waiting.remove(resident)
                self._changed.notify_all()
            for victim in victims:
                self._drop(victim)
            resident.size = size
        for victim in victims:
            self._unload(victim, f"to make room for {resident.entry.reference}")

    def _await_room(self, resident: Resident, size: int) -> list[Resident]:
        """Loads take turns, or small models would keep taking a large one's room."""
        impatient_at = time.monotonic() + _PATIENCE_SECONDS
        while True:
            is_first = self._waiting[0] is resident
            loaded = sorted((other for other in self._all if other.model), key=self._worth)
            # That may take minutes, so meanwhile others need not wait their turn.
            is_draining = any(other.users and not self._is_open(other) for other in loaded)
            may_go = is_first or (is_draining and resident.entry not in self._displaced)
            is_needed = resident.users and resident.evicts and not self._closed
            victims = self._victims(size, loaded if is_needed else [])
            if may_go and victims is not None:
                return victims
            if not is_needed:
                self._drop(resident)  # Before another request can join it.
                raise NoRoomError("there is no room for it")
            if time.monotonic() >= impatient_at:
                impatient_at = time.monotonic() + _PATIENCE_SECONDS
                busy = [other for other in loaded if other.users]
                if is_first and busy and not is_draining:
                    self._close(busy[0])  # Its next requests wait for it to load again.
                    self._displaced.add(busy[0].entry)
                    self._changed.notify_all()
            self._changed.wait(impatient_at - time.monotonic())

    def _victims(self, size: int, candidates: list[Resident]) -> list[Resident] | None:
        """None if the idle ones would not be enough: then all of them stay."""
        lacking, victims = self.size + size - self._budget, []
        for candidate in candidates:
            if lacking > 0 and not candidate.users:
                victims.append(candidate)
                lacking -= candidate.size
        return victims if lacking <= 0 else None

    def _worth(self, resident: Resident) -> tuple[bool, bool, float]:
        """A shadow is always used just after its live version, and must go before it."""
        return self._is_open(resident), resident.evicts, resident.last_used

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
            victims = [r for r in idle if not self._is_open(r) or is_unwanted(r)]
            for victim in victims:
                self._drop(victim)
        for victim in victims:
            self._unload(victim, "as it is idle")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _unload(self, resident: Resident, why: str) -> None:
        freed, resident.model = resident.model and weakref.ref(resident.model), None
        if freed and freed():
            gc.collect()  # The traceback of a failed request may still hold it.
        release_free_memory()
        self._metrics.count_unload(resident.entry.reference)
        logger.info("Unloaded %s, %s", resident.entry.reference, why)

    def _is_open(self, resident: Resident) -> bool:
        return self._open.get(resident.entry) is resident

    def _close(self, resident: Resident) -> None:
        if self._is_open(resident):
            del self._open[resident.entry]

    def _drop(self, resident: Resident) -> None:
        with self._changed:
            self._close(resident)
            self._all.discard(resident)
            self._changed.notify_all()
