"""The versions in one process's memory: their states, reference counts, pins and budget.

QUEUED -> LOADING -> READY -> DRAINING -> UNLOADED
QUEUED or LOADING -> FAILED -> UNLOADED, when a retry is due
"""

import asyncio
import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, Protocol, TypeVar

from berth.backends.base import Backend, Session
from berth.backends.memory import release_free_memory
from berth.errors import BerthError, NotReadyError
from berth.registry.controller import StoreReport
from berth.registry.routes import Entry, Policy
from berth.registry.watcher import cause_of, read_entry, version_files
from berth.repository.layout import PLAN_FILE, TOKENIZER_FILE, Reference, Repository
from berth.repository.manifest import Manifest
from berth.repository.variants import PrecisionVariant, fp32_variant, int8_variant

logger = logging.getLogger(__name__)

IDLE_SECONDS = 60.0
"""A version that was loaded only for `NAME@VERSION` requests is unloaded after this idle time."""
RETRY_SECONDS = 300.0
"""A failed load is retried after this long even if no file changed: memory may have come free."""
LOAD_SECONDS = 1800.0
"""A load fails if it takes longer than this. Building a TensorRT engine takes minutes."""

# A failed version's changed files must stay unchanged this long, so that a copy can finish.
_QUIET_SECONDS = 0.5
# A load waits this long for a model to go idle, and then drains a busy one.
_PATIENCE_SECONDS = 1.0
_COLLECT_SECONDS = 2.0
_LOADS_AT_ONCE = 4
# Caps on-demand versions, or a client that asks for every old version would exhaust memory.
_MOST_WITHOUT_BUDGET = 4
# A parsed tokenizer takes about this many times the size of its file.
_TOKENIZER_FACTOR = 16
_MEGABYTE = 1_000_000


class Loaded(Protocol):
    """What the registry needs of a loaded version."""

    reference: Reference
    session: Session

    def describe(self) -> str: ...


class LoadMetrics(Protocol):
    """The metrics that the store records."""

    def expect_loads(self, model: Reference) -> None: ...
    def observe_load(self, model: Reference, seconds: float) -> None: ...
    def count_unload(self, model: Reference) -> None: ...


ModelT = TypeVar("ModelT", bound=Loaded)


class State(Enum):
    """A slot's lifecycle state."""

    QUEUED = auto()
    """Waiting for a loader thread, or for room in the budget."""
    LOADING = auto()
    READY = auto()
    DRAINING = auto()
    """Finishing its requests before it is unloaded. A new request loads another copy."""
    FAILED = auto()
    UNLOADED = auto()


@dataclass(eq=False)
class Slot(Generic[ModelT]):
    """One version's place in the store, from the start of its load until it is unloaded."""

    entry: Entry
    state: State = State.QUEUED
    model: ModelT | None = None
    users: int = 0
    """The reference count: requests that are using the model, or waiting for it."""
    last_used: float = 0.0
    on_demand: bool = False
    """Whether a request has used it while it was not pinned. Only then does its size count."""
    evicts: bool = False
    """Whether its load may evict others. A shadow's may not."""
    size: int = 0
    """The budget used: bytes under `--max-memory` (the peak while loading), or otherwise 1."""
    cause: str = ""
    """Why it did not load."""
    files: object = None
    """The state of the version's files at the last load. A change triggers an early retry."""
    retry_at: float = 0.0
    is_decided: bool = False
    """Whether the routes now take its failure into account."""
    settled: Future[None] = field(default_factory=Future)

    async def wait(self) -> ModelT:
        """Returns the model once it has loaded."""
        if not self.settled.done():
            await asyncio.wrap_future(self.settled)
        if self.model is None:
            raise NotReadyError(f"{self.entry.reference} is not loaded: {self.cause}")
        return self.model


class Footprint(NamedTuple):
    """A version's memory, in bytes."""

    loaded: int
    loading: int


def footprint(folder: Path, manifest: Manifest, backend: Backend) -> Footprint:
    """Estimates a version's memory from the size of its files."""
    variants = [PrecisionVariant(manifest)]
    if manifest.recheck:
        variants = [fp32_variant(manifest), int8_variant(manifest, manifest.recheck)]
    loaded = loading = float(_TOKENIZER_FACTOR * (folder / TOKENIZER_FILE).stat().st_size)
    for variant in variants:  # In the order that they load.
        names = variant.manifest.checksums.keys() - {TOKENIZER_FILE, PLAN_FILE}
        stored = sum((folder / f"{name}{variant.suffix}").stat().st_size for name in names)
        held, peak = backend.memory_factors(variant.manifest)
        loading = max(loading, loaded + peak * stored)
        loaded += held * stored
    return Footprint(int(loaded), int(loading))


class Store(Generic[ModelT]):
    """Loads pinned versions ahead of requests, and others on demand, as an LRU cache."""

    def __init__(
        self,
        repository: Repository,
        policy: Policy,
        backend: Backend,
        load: Callable[[Entry], ModelT],
        metrics: LoadMetrics,
    ) -> None:
        self._repository, self._policy, self._backend = repository, policy, backend
        self._load_model, self._metrics = load, metrics
        self.changed = threading.Event()
        """Set when a load starts or ends."""
        self._lock = threading.Condition()
        self._slots: dict[str, Slot[ModelT]] = {}
        """All slots but the draining ones, by fingerprint."""
        self._draining: set[Slot[ModelT]] = set()
        self._wanted: dict[str, Entry] = {}
        self._pinned: set[str] = set()
        self._awaiting_room: list[Slot[ModelT]] = []
        self._displaced: set[Entry] = set()
        """Versions drained for the first load in `_awaiting_room`. They must not reload first."""
        self._loaded_since_report: set[str] = set()
        self._unfreed: list[weakref.ref[ModelT]] = []
        self._collected_at = 0.0
        self._is_closed = False
        # One pinned version at a time, since no budget bounds the peak of their loads.
        self._pinned_loads = ThreadPoolExecutor(1, "berth-preload")
        self._demand_loads = ThreadPoolExecutor(_LOADS_AT_ONCE, "berth-load")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._lock.notify_all()
        for pool in (self._pinned_loads, self._demand_loads):
            pool.shutdown(cancel_futures=True)

    # For requests.

    def acquire(self, entry: Entry, *, evicts: bool = True) -> Slot[ModelT]:
        """Holds a version in memory until `release`, and starts its load if it needs one."""
        with self._lock:
            slot = self._slots.get(entry.fingerprint) or self._start(entry, self._demand_loads)
            slot.users += 1
            slot.evicts |= evicts
            slot.on_demand |= entry.fingerprint not in self._pinned
            return slot

    def release(self, slot: Slot[ModelT]) -> None:
        with self._lock:
            slot.users -= 1
            slot.last_used = time.monotonic()
            if not slot.users and self._awaiting_room:
                self._lock.notify_all()

    def model_of(self, entry: Entry) -> ModelT | None:
        return slot.model if (slot := self._slots.get(entry.fingerprint)) else None

    def has_failed(self, entry: Entry) -> bool:
        slot = self._slots.get(entry.fingerprint)
        return slot is not None and slot.state is State.FAILED

    def find(self, reference: Reference) -> Entry | None:
        with self._lock:
            entries = (slot.entry for slot in self._slots.values())
            return next((entry for entry in entries if entry.reference == reference), None)

    @property
    def bytes(self) -> int:
        """The part of the memory budget that is in use."""
        with self._lock:
            return sum(slot.size for slot in self._counted()) if self._policy.memory_budget else 0

    # For the registry's loop.

    def report(self, revision: int) -> StoreReport:
        with self._lock:
            slots = self._slots.items()
            # A version that was evicted since the last report has still proved to be intact.
            loaded, self._loaded_since_report = self._loaded_since_report, set()
            return StoreReport(
                revision,
                frozenset(loaded.union(key for key, slot in slots if slot.state is State.READY)),
                frozenset(key for key, slot in slots if not slot.settled.done()),
                {key: slot.cause for key, slot in slots if slot.state is State.FAILED},
            )

    def want(self, entries: Sequence[Entry], standby: Entry | None) -> None:
        """Pins these versions. Under a memory budget, only checks that each of them can fit."""
        wanted = {entry.fingerprint: entry for entry in entries}
        new = [entry for key, entry in wanted.items() if key not in self._wanted]
        with self._lock:
            self._wanted = wanted
            if not self._policy.memory_budget:
                self._pinned = {*wanted, *([standby.fingerprint] if standby else [])}
                self._lock.notify_all()
        for entry in new if self._policy.memory_budget else ():
            self._metrics.expect_loads(entry.reference)
            slot = Slot[ModelT](entry, files=version_files(self._repository, entry.reference))
            try:
                self._footprint(entry)
            # Fail now, so that a rollout stops at a version that is too large.
            except Exception as error:
                with self._lock:
                    if self._slots.setdefault(entry.fingerprint, slot) is slot:
                        self._fail(slot, error)

    def reconcile(self, decided: Collection[str]) -> None:
        """Unloads what is no longer needed, and then loads the pinned versions that are missing.

        `decided` has the failures that the routes already reflect. Only those may be retried.
        """
        with self._lock:
            slots = dict(self._slots)
        for key in decided:
            if self._is_retry_due(slots[key]):
                self._remove(slots[key])
        unrouted = [s for key, s in slots.items() if s.model and key not in self._wanted]
        replaced = [slot for slot in unrouted if self._is_replaced(slot.entry)]
        with self._lock:
            for slot in unrouted:
                if slot.state is State.READY and (slot in replaced or self._is_unused(slot)):
                    self._drain(slot)
            victims = [slot for slot in self._draining if not slot.users]
            for victim in victims:
                self._remove(victim)
        for victim in victims:
            self._unload(victim, "as it is no longer in use")
        if self._unfreed and time.monotonic() - self._collected_at > _COLLECT_SECONDS:
            self._collect()
        with self._lock:
            for key, entry in self._wanted.items():
                if key in self._pinned and key not in self._slots:
                    self._start(entry, self._pinned_loads)

    def _is_retry_due(self, slot: Slot[ModelT]) -> bool:
        slot.is_decided = True
        if (files := version_files(self._repository, slot.entry.reference)) != slot.files:
            slot.files, slot.retry_at = files, time.monotonic() + _QUIET_SECONDS
        return time.monotonic() >= slot.retry_at

    def _is_replaced(self, entry: Entry) -> bool:
        """Whether the version has been deleted, or another export has taken its number."""
        with suppress(BerthError):
            return read_entry(self._repository, entry.reference, entry) != entry
        with suppress(OSError):
            return not self._repository.is_absent()
        return False

    def _is_unused(self, slot: Slot[ModelT]) -> bool:
        is_recent = slot.on_demand and time.monotonic() - slot.last_used <= IDLE_SECONDS
        return not (slot.users or is_recent or slot.entry.fingerprint in self._pinned)

    # Loading and unloading.

    def _start(self, entry: Entry, pool: ThreadPoolExecutor) -> Slot[ModelT]:
        slot: Slot[ModelT] = Slot(entry)
        slot.settled.set_running_or_notify_cancel()  # So that no single waiter can cancel it.
        pool.submit(self._load, slot)
        self._slots[entry.fingerprint] = slot
        self._metrics.expect_loads(entry.reference)
        self.changed.set()
        return slot

    def _load(self, slot: Slot[ModelT]) -> None:
        entry = slot.entry
        try:
            slot.files = version_files(self._repository, entry.reference)
            size, peak = self._footprint(entry) if self._policy.memory_budget else (1, 1)
            if not self._reserve(slot, peak):
                self._settle(slot, State.UNLOADED, "there is no room for it")
                return
            started = time.perf_counter()
            model = self._load_in_time(entry)
        except Exception as error:  # One broken model must not stop the others.
            self._fail(slot, error)
            return
        release_free_memory()
        self._metrics.observe_load(entry.reference, time.perf_counter() - started)
        logger.info("Loaded %s (%s)", entry.reference, model.describe())
        with self._lock:
            slot.model, slot.size, slot.last_used = model, size, time.monotonic()
            self._loaded_since_report.add(entry.fingerprint)
            self._settle(slot, State.READY)

    def _load_in_time(self, entry: Entry) -> ModelT:
        """Loads on a thread that can be abandoned, so that a hung load blocks no later one."""
        outcome: SimpleQueue[ModelT | str] = SimpleQueue()

        def load() -> None:
            try:
                outcome.put(self._load_model(entry))
            except Exception as error:  # As text, since its traceback holds the weights.
                outcome.put(cause_of(error))

        threading.Thread(target=load, name="berth-loader", daemon=True).start()
        try:
            model = outcome.get(timeout=LOAD_SECONDS)
        except Empty:
            model = f"it did not load within {LOAD_SECONDS:g} s"
        if isinstance(model, str):
            raise BerthError(model)
        return model

    def _fail(self, slot: Slot[ModelT], error: Exception) -> None:
        if slot.entry.fingerprint not in self._wanted:  # The controller logs the others, once.
            logger.error("Cannot serve %s: %s", slot.entry.reference, cause_of(error))
        # Triton may come back at any time, so every poll tries again.
        delay = self._policy.poll_interval / 2 if self._policy.remote else RETRY_SECONDS
        with self._lock:
            slot.size, slot.retry_at = 0, time.monotonic() + delay
            self._settle(slot, State.FAILED, cause_of(error))

    def _settle(self, slot: Slot[ModelT], state: State, cause: str = "") -> None:
        with self._lock:
            slot.state, slot.cause = state, cause
            slot.settled.set_result(None)
            self._lock.notify_all()
        self.changed.set()

    def _drain(self, slot: Slot[ModelT]) -> None:
        del self._slots[slot.entry.fingerprint]
        self._draining.add(slot)
        slot.state = State.DRAINING
        self._lock.notify_all()

    def _remove(self, slot: Slot[ModelT]) -> None:
        with self._lock:
            if self._slots.get(slot.entry.fingerprint) is slot:
                del self._slots[slot.entry.fingerprint]
            self._draining.discard(slot)
            slot.state = State.UNLOADED
            self._lock.notify_all()

    def _unload(self, slot: Slot[ModelT], why: str) -> None:
        if slot.model is not None:
            self._unfreed.append(weakref.ref(slot.model))
            slot.model = None
        self._collect()
        self._metrics.count_unload(slot.entry.reference)
        logger.info("Unloaded %s, %s", slot.entry.reference, why)

    def _collect(self) -> None:
        if any(model() is not None for model in self._unfreed):
            gc.collect()  # The traceback of a failed request may still hold a model.
        self._unfreed = [model for model in self._unfreed if model() is not None]
        self._collected_at = time.monotonic()
        release_free_memory()

    # The budget.

    def _footprint(self, entry: Entry) -> Footprint:
        """The version's footprint. Raises if it could not fit even alone."""
        folder = self._repository.version_folder(entry.name, entry.version)
        needed = footprint(folder, entry.manifest, self._backend)
        if needed.loading > (budget := self._policy.memory_budget):
            raise BerthError(
                f"loading it takes about {needed.loading / _MEGABYTE:.1f} MB, which is over the "
                f"budget of {budget / _MEGABYTE:.1f} MB (--max-memory, divided among any workers)."
            )
        return needed

    def _counted(self) -> list[Slot[ModelT]]:
        slots = (*self._slots.values(), *self._draining)
        return [s for s in slots if s.on_demand and s.entry.fingerprint not in self._pinned]

    def _reserve(self, slot: Slot[ModelT], size: int) -> bool:
        """Evicts other versions until `size` fits. Returns False if the load is abandoned."""
        with self._lock:
            self._awaiting_room.append(slot)
            victims = self._await_room(slot, size)
            if self._awaiting_room[0] is slot:
                self._displaced.clear()
            self._awaiting_room.remove(slot)
            self._lock.notify_all()
            if victims is None:
                self._remove(slot)  # Before another request can acquire it.
                return False
            for victim in victims:
                self._remove(victim)
            slot.state, slot.size = State.LOADING, size
        for victim in victims:
            self._unload(victim, f"to make room for {slot.entry.reference}")
        return True

    def _await_room(self, slot: Slot[ModelT], size: int) -> list[Slot[ModelT]] | None:
        """Waits for room, and returns the slots to evict, or None if the load is abandoned.

        Loads go in order of arrival, or small models would keep taking a large one's room.
        """
        drain_at = time.monotonic() + _PATIENCE_SECONDS
        while slot.entry.fingerprint not in self._pinned:
            if self._is_closed or not slot.on_demand:
                return None
            is_first = self._awaiting_room[0] is slot
            loaded = sorted(
                (other for other in self._counted() if other.model), key=_eviction_order
            )
            # Draining may take minutes, so meanwhile other loads need not wait their turn.
            is_draining = any(other.users and other.state is State.DRAINING for other in loaded)
            may_go = is_first or (is_draining and slot.entry not in self._displaced)
            may_evict = slot.users and slot.evicts
            victims = self._victims(size, loaded if may_evict else [])
            if may_go and victims is not None:
                return victims
            if not may_evict:
                return None
            if time.monotonic() >= drain_at:
                drain_at = time.monotonic() + _PATIENCE_SECONDS
                busy = [other for other in loaded if other.users]
                if is_first and busy and not is_draining:
                    self._drain(busy[0])
                    self._displaced.add(busy[0].entry)
            self._lock.wait(drain_at - time.monotonic())
        return []

    def _victims(self, size: int, loaded: list[Slot[ModelT]]) -> list[Slot[ModelT]] | None:
        """The idle slots to evict so that `size` fits, or None if evicting all is not enough."""
        budget = self._policy.memory_budget or _MOST_WITHOUT_BUDGET
        lacking, victims = sum(slot.size for slot in self._counted()) + size - budget, []
        for candidate in loaded:
            if lacking > 0 and not candidate.users:
                victims.append(candidate)
                lacking -= candidate.size
        return victims if lacking <= 0 else None


def _eviction_order(slot: Slot[ModelT]) -> tuple[bool, bool, float]:
    """Draining slots, then shadows, then the least recently used."""
    # A shadow is always used just after its live version, so plain LRU would evict the wrong one.
    return slot.state is State.READY, slot.evicts, slot.last_used
