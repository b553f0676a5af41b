"""Versions that are loaded on demand: all of them under `--max-memory`, and else those not live."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from berth.engine.catalog import Catalog
from berth.engine.entry import Entry, Failure
from berth.engine.footprint import Footprint, footprint
from berth.engine.model import LoadedModel
from berth.engine.opener import Opener, cause_of
from berth.engine.residents import NoRoomError, Resident, Residents
from berth.errors import BerthError, NotReadyError
from berth.repository.layout import MANIFEST_FILE, Reference, file_state
from berth.repository.manifest import read_manifest

logger = logging.getLogger(__name__)

IDLE_SECONDS = 60.0
"""After this, a version that only requests for its number keep in memory is unloaded."""

_SWEEP_SECONDS = 0.5
_LOADS_AT_ONCE = 4
# Or a client that asks for every old version would fill the machine.
_MOST_WITHOUT_BUDGET = 4
_MEGABYTE = 1_000_000


class ModelCache:
    def __init__(self, catalog: Catalog, opener: Opener) -> None:
        self._catalog, self._opener, self._repository = catalog, opener, opener.repository
        self._budget = opener.settings.memory_budget // opener.peers.workers
        self.residents = Residents(self._budget or _MOST_WITHOUT_BUDGET, opener.metrics)
        self._entries: dict[Reference, tuple[Entry, object]] = {}
        """With the state of each one's manifest."""
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._loads = ThreadPoolExecutor(_LOADS_AT_ONCE, "berth-load")
        self._sweeper = threading.Thread(target=self._sweep, name="berth-sweeper", daemon=True)

    def close(self) -> None:
        self._stopping.set()
        self.residents.close()
        self._loads.shutdown(cancel_futures=True)
        if self._sweeper.is_alive():
            self._sweeper.join()

    @property
    def bytes(self) -> int:
        return self.residents.size if self._budget else 0

    def known(self, reference: Reference) -> Entry | None:
        """With no look at the disk."""
        return self._entries.get(reference, (None,))[0]

    def entry(self, reference: Reference) -> Entry:
        """The same one, for as long as the same export stands in its folder."""
        folder = self._repository.version_folder(reference.name, reference.version or 0)
        with self._lock:
            state = file_state(folder / MANIFEST_FILE)
            entry, earlier = self._entries.get(reference, (None, None))
            if entry is None or state != earlier:
                manifest = read_manifest(folder)
                if entry is None or manifest != entry.manifest:
                    entry = Entry(reference, manifest)
                    self._opener.metrics.expect_loads(reference)
                self._entries[reference] = entry, state
            if self._sweeper.ident is None:
                self._sweeper.start()
        return entry

    @asynccontextmanager
    async def using(self, entry: Entry, *, evicts: bool = True) -> AsyncIterator[LoadedModel]:
        """Loads it once, however many wait, and keeps it until the block ends."""
        if entry.failure:
            raise NotReadyError(f"{entry.reference} is not loaded: {entry.failure.cause}")
        resident, is_new = self.residents.join(entry, evicts=evicts)
        try:
            if is_new:
                self._loads.submit(self._load, resident)
            if not resident.settled.done():
                await asyncio.wrap_future(resident.settled)
            if not resident.model:
                raise NotReadyError(f"{entry.reference} is not loaded: {resident.refusal}")
            yield resident.model
        finally:
            self.residents.leave(resident)

    def _load(self, resident: Resident) -> None:
        entry, opener, files = resident.entry, self._opener, None
        try:
            files = self._repository.file_states(entry.name, entry.version)
            size, peak = self.footprint(entry) if self._budget else (1, 1)
            self.residents.reserve(resident, peak)
            self.residents.settle(resident, opener.open(entry, with_peers=False), size)
        except NoRoomError as error:
            self.residents.refuse(resident, str(error))
        except Exception as error:  # One broken model must not stop the others.
            cause = cause_of(error)
            logger.error("Cannot serve %s: %s", entry.reference, cause)
            entry.failure = Failure.of(cause, files, is_remote=opener.settings.remote)
            self.residents.refuse(resident, cause)

    def footprint(self, entry: Entry) -> Footprint:
        """Raises if it can never fit."""
        folder = self._repository.version_folder(entry.name, entry.version)
        needed = footprint(folder, entry.manifest, self._opener.backend)
        if needed.loading > self._budget:
            whose = ", for each worker" if self._opener.peers.workers > 1 else ""
            raise BerthError(
                f"loading it takes about {needed.loading / _MEGABYTE:.1f} MB, which is over the "
                f"budget of {self._budget / _MEGABYTE:.1f} MB (--max-memory{whose})."
            )
        return needed

    def _sweep(self) -> None:
        while not self._stopping.wait(_SWEEP_SECONDS):
            self._sweep_once()

    def _sweep_once(self) -> None:
        routes = self._catalog.routes.values()
        routed = {entry for route in routes for entry in route.entries}
        for entry in routed | {entry for entry, _ in list(self._entries.values())}:
            with suppress(OSError):
                self._look_again(entry, is_routed=entry in routed)
        serving = {entry for route in routes for entry in route.roles()}

        def is_unwanted(resident: Resident) -> bool:
            entry, idle = resident.entry, time.monotonic() - resident.last_used
            is_gone = self.known(entry.reference) is not entry
            return entry not in serving and (is_gone or idle > IDLE_SECONDS)

        self.residents.unload_idle(is_unwanted)

    def _look_again(self, entry: Entry, *, is_routed: bool) -> None:
        """The loader follows the files of those that it routes to."""
        if not is_routed and not self._repository.is_absent():
            try:
                self.entry(entry.reference)
            except BerthError:
                self._entries.pop(entry.reference, None)
        if failure := entry.failure:
            files = self._repository.file_states(entry.name, entry.version)
            if not failure.still_applies(files):
                entry.failure = None
