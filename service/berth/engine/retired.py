"""Models that serve no more. The one that a promotion has just replaced stays, for a rollback."""

import gc
import logging
import time
import weakref
from collections.abc import Mapping

from berth.backends.memory import release_free_memory
from berth.engine.entry import Entry, Route
from berth.engine.metrics import Metrics
from berth.engine.model import LoadedModel

logger = logging.getLogger(__name__)

STANDBY_SECONDS = 600.0


class Retired:
    """Changed by the loader alone. The event loop may look at the standby."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.standby: Entry | None = None
        self._standby_since = 0.0
        self._unloading: list[weakref.ref[LoadedModel]] = []

    def unload(self, entry: Entry) -> None:
        if entry.model:
            self._metrics.count_unload(entry.reference)
            self._unloading.append(weakref.ref(entry.model))

    def keep(self, entry: Entry) -> None:
        if entry.model:
            self._drop_standby()
            self.standby, self._standby_since = entry, time.monotonic()

    def matching(self, entry: Entry) -> Entry | None:
        """The standby, if it is the same export."""
        standby = self.standby
        return standby if standby and standby.fingerprint == entry.fingerprint else None

    def revive(self, entry: Entry) -> LoadedModel | None:
        if standby := self.matching(entry):
            self.standby = None
        return standby.model if standby else None

    def make_room(self) -> None:
        """Before the loader loads, to lower the peak. Workers' shared weights go only after it."""
        self._drop_standby()
        self._collect()

    def free(self, routes: Mapping[str, Route]) -> None:
        if self.standby and not self._is_wanted(self.standby, routes):
            self._drop_standby()
        self._collect()

    def _is_wanted(self, standby: Entry, routes: Mapping[str, Route]) -> bool:
        is_recent = time.monotonic() - self._standby_since < STANDBY_SECONDS
        return is_recent and routes.get(standby.name, Route()).previous == standby.version

    def _drop_standby(self) -> None:
        if standby := self.standby:
            self.standby = None
            self.unload(standby)
            logger.info("Unloaded %s, which was kept for a rollback", standby.reference)

    def _collect(self) -> None:
        if self._unloading:
            gc.collect()  # The traceback of a failed request may still hold one.
            self._unloading = [model for model in self._unloading if model() is not None]
            release_free_memory()
