"""From the model that a request names to a version in memory."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from berth.engine.cache import ModelCache
from berth.engine.catalog import Catalog, check_fits
from berth.engine.entry import Entry
from berth.engine.model import LoadedModel
from berth.engine.retired import Retired
from berth.engine.trace import Trace
from berth.errors import BerthError, DeadlineExceededError, NotReadyError
from berth.repository.layout import Reference, Repository
from berth.tasks import AnyTask

_START_POLL_SECONDS = 0.02


class Router:
    def __init__(
        self,
        repository: Repository,
        catalog: Catalog,
        cache: ModelCache,
        retired: Retired,
        timeout: float,
    ) -> None:
        self._repository, self._catalog, self._cache = repository, catalog, cache
        self._retired, self._timeout = retired, timeout

    async def started(self, timeout: float = 0) -> None:
        """The ports open first, and a request that comes before the models waits for them."""
        deadline = time.monotonic() + (timeout or self._timeout)
        while not self._catalog.has_started:
            if time.monotonic() > deadline:
                raise NotReadyError("the models are loading")
            await asyncio.sleep(_START_POLL_SECONDS)

    async def find(self, wanted: str, routing_key: str | None = None) -> Entry:
        """By name, `NAME@VERSION` or source id. It loads nothing."""
        await self.started()
        catalog = self._catalog
        if "@" in wanted and (entry := catalog.numbered(wanted) or await self._on_demand(wanted)):
            return entry
        return catalog.choose(wanted, routing_key)

    def in_memory(self, entry: Entry) -> LoadedModel | None:
        return entry.model or self._cache.residents.model_of(entry)

    @asynccontextmanager
    async def using(
        self,
        wanted: str | None,
        trace: Trace,
        task: type[AnyTask] | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[LoadedModel]:
        """The version that answers this request. With no `wanted`, the one that fits `task`."""
        entry = await self._choose(wanted, trace, task)
        if entry.model:
            yield entry.model
            return
        async with AsyncExitStack() as stack:
            is_cold = not self.in_memory(entry)
            started, seconds = time.perf_counter(), min(self._timeout, timeout or self._timeout)
            try:
                async with asyncio.timeout(seconds):
                    while not (model := await self._try(entry, stack)):
                        entry = await self._choose_again(wanted, trace, task)
            except TimeoutError:
                raise DeadlineExceededError(
                    f"{entry.reference} did not load within {seconds:g} s"
                ) from None
            trace.load = time.perf_counter() - started if is_cold else 0
            yield model

    async def _choose(self, wanted: str | None, trace: Trace, task: type[AnyTask] | None) -> Entry:
        await self.started()
        if wanted is None and task:
            wanted = self._catalog.name_for(task)
        entry = await self.find(wanted or "", trace.routing_key)
        if task:
            check_fits(task, entry.name, entry.manifest)
        trace.model, trace.version = entry.name, str(entry.version)
        return entry

    async def _try(self, entry: Entry, stack: AsyncExitStack) -> LoadedModel | None:
        try:
            return entry.model or await stack.enter_async_context(self._cache.using(entry))
        except NotReadyError:
            if not entry.failure:
                raise
            return None

    async def _choose_again(
        self, wanted: str | None, trace: Trace, task: type[AnyTask] | None
    ) -> Entry:
        """A name falls back to the version before, and from a canary to the live one."""
        entry = await self._choose(wanted, trace, task)
        if failure := entry.failure:
            raise NotReadyError(f"{entry.reference} is not loaded: {failure.cause}")
        return entry

    async def _on_demand(self, wanted: str) -> Entry | None:
        reference = None
        with suppress(BerthError):
            reference = Reference.parse(wanted)
        if not (reference and self._catalog.allows(reference.name)):
            return None
        entry = self._cache.known(reference) or await asyncio.to_thread(self._read, reference)
        return entry and (self._retired.matching(entry) or entry)

    def _read(self, reference: Reference) -> Entry | None:
        """From the disk, since it may have been published since the last poll."""
        try:
            if reference.version in self._repository.versions(reference.name):
                return self._cache.entry(reference)
        except NotADirectoryError:
            pass
        except (BerthError, OSError) as error:
            raise NotReadyError(f"{reference} is not loaded: {error}") from error
        return None
