"""Gives a request one version, and holds that version in memory until the request ends."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Protocol, cast

from berth.errors import BerthError, DeadlineExceededError, NotReadyError
from berth.registry.catalog import Catalog, check_fits
from berth.registry.routes import Entry, Policy
from berth.registry.store import ModelT, Slot, State, Store
from berth.registry.watcher import read_entry
from berth.repository.layout import Reference, Repository
from berth.tasks import AnyTask

_WAIT_SECONDS = 0.02


class RoutedTrace(Protocol):
    """The fields of a request's trace that routing reads and writes."""

    routing_key: str
    model: str
    version: str
    load: float


@dataclass(slots=True)
class Lease(Generic[ModelT]):
    """A request's reference to a version. `with` gives the model, and then releases it."""

    store: Store[ModelT]
    slot: Slot[ModelT]

    def __enter__(self) -> ModelT:
        return cast(ModelT, self.slot.model)  # `Router.lease` has waited for it.

    def __exit__(self, *_: object) -> None:
        self.store.release(self.slot)


class Router(Generic[ModelT]):
    """Routes requests to model versions. Every wait is bounded by the request's timeout."""

    def __init__(
        self,
        repository: Repository,
        policy: Policy,
        catalog: Catalog[ModelT],
        store: Store[ModelT],
        timeout: float,
    ) -> None:
        self._repository, self._policy, self._timeout = repository, policy, timeout
        self._catalog, self._store = catalog, store

    def through(self, catalog: Catalog[ModelT]) -> "Router[ModelT]":
        """A router to the same store, which finds only the models that `catalog` reaches."""
        return Router(self._repository, self._policy, catalog, self._store, self._timeout)

    async def started(self, timeout: float = 0) -> None:
        """Waits for the first models, since the ports open before they have loaded."""
        deadline = time.monotonic() + (timeout or self._timeout)
        while not self._catalog.has_started:
            if time.monotonic() > deadline:
                raise NotReadyError("the models are loading")
            await asyncio.sleep(_WAIT_SECONDS)

    async def find(self, wanted: str, routing_key: str | None = None) -> Entry:
        """The version that a name, `NAME@VERSION` or source id means. It loads nothing."""
        await self.started()
        return await self._find(wanted, routing_key)

    def in_memory(self, entry: Entry) -> ModelT | None:
        return self._store.model_of(entry)

    async def lease(
        self,
        wanted: str | None,
        trace: RoutedTrace,
        task: type[AnyTask] | None = None,
        timeout: float | None = None,
    ) -> Lease[ModelT]:
        """Chooses a version and holds it in memory. With no `wanted`, chooses by `task`."""
        seconds = min(self._timeout, timeout or self._timeout)
        if not self._catalog.has_started:
            started = time.perf_counter()
            await self.started(seconds)
            trace.load = time.perf_counter() - started
        slot = self._store.acquire(await self._choose(wanted, trace, task))
        if slot.model is not None:
            return Lease(self._store, slot)
        started = time.perf_counter()
        try:
            async with asyncio.timeout(seconds - trace.load):
                while await self._failed_and_decided(slot, wanted):
                    entry = await self._choose(wanted, trace, task)
                    if entry == slot.entry and slot.state is State.FAILED:
                        break
                    failed, slot = slot, self._store.acquire(entry)
                    self._store.release(failed)
                trace.load += time.perf_counter() - started
                await slot.wait()  # Raises the cause of a failure.
        except BaseException as error:
            self._store.release(slot)
            if isinstance(error, TimeoutError):
                late = f"{slot.entry.reference} did not load within {seconds:g} s"
                raise DeadlineExceededError(late) from None
            raise
        return Lease(self._store, slot)

    async def _choose(
        self, wanted: str | None, trace: RoutedTrace, task: type[AnyTask] | None
    ) -> Entry:
        if wanted is None and task:
            wanted = self._catalog.name_for(task)
        entry = await self._find(wanted or "", trace.routing_key)
        if task:
            check_fits(task, entry.name, entry.manifest)
        trace.model, trace.version = entry.name, str(entry.version)
        return entry

    async def _find(self, wanted: str, routing_key: str | None) -> Entry:
        catalog = self._catalog
        if "@" in wanted and (entry := catalog.numbered(wanted) or await self._unrouted(wanted)):
            return entry
        return catalog.choose(wanted, routing_key)

    async def _failed_and_decided(self, slot: Slot[ModelT], wanted: str | None) -> bool:
        """Waits for a load. If it fails, waits for the controller's verdict and returns True.

        A worker never falls back by itself, or two workers could answer from different versions.
        """
        with suppress(NotReadyError):
            await slot.wait()
        if slot.model or wanted == str(slot.entry.reference):
            return False
        while slot.state is State.FAILED and not slot.is_decided:
            await asyncio.sleep(_WAIT_SECONDS)
        return slot.is_decided

    async def _unrouted(self, wanted: str) -> Entry | None:
        """Finds a version that is in no route, and can be requested only as `NAME@VERSION`."""
        reference = None
        with suppress(BerthError):
            reference = Reference.parse(wanted)
        if not (reference and self._policy.follows(reference.name)):
            return None
        if not self._catalog.reaches(reference.name):
            return None
        return self._store.find(reference) or await asyncio.to_thread(self._read, reference)

    def _read(self, reference: Reference) -> Entry | None:
        """Reads the disk, since the version may have been published after the last poll."""
        try:
            if reference.version in self._repository.versions(reference.name):
                return read_entry(self._repository, reference)
        except NotADirectoryError:
            pass
        except (BerthError, OSError) as error:
            raise NotReadyError(f"{reference} is not loaded: {error}") from error
        return None
