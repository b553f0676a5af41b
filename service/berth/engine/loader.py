"""Keeps the catalog in step with the repository."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence

from berth.engine.cache import ModelCache
from berth.engine.catalog import Catalog
from berth.engine.entry import Entry, Failure, Route
from berth.engine.lineup import Lineup
from berth.engine.opener import Opener
from berth.engine.polls import Polls, Removals
from berth.engine.retired import Retired
from berth.repository.layout import Reference
from berth.repository.releases import Release

logger = logging.getLogger(__name__)

Releases = Mapping[str, Release]
Fingerprints = dict[str, frozenset[str]]
"""Of each name's versions, and of what they are in its release."""


class Loader:
    """A version is loaded and warmed before the catalog names it, unless there is a memory budget.

    Requests hold on to their model, so the one it replaces goes when the last of them is answered.
    """

    def __init__(
        self,
        catalog: Catalog,
        opener: Opener,
        cache: ModelCache,
        wanted: Sequence[Reference],
        *,
        trials: bool,
    ) -> None:
        self.catalog, self._opener, self._cache = catalog, opener, cache
        self._repository, self._wanted, self._trials = opener.repository, wanted, trials
        self._removals = Removals(self._repository, opener.settings.seconds_between_polls)
        # Before the first load, so that a promotion during it is noticed.
        self._polls = Polls(self._repository, opener.settings.seconds_between_polls)
        self._failures: dict[Reference, Failure] = {}
        self._prepared: tuple[dict[str, Route], dict[Reference, Failure]] = {}, {}
        self._replaced: Mapping[str, Route] | None = None
        self.retired = Retired(opener.metrics)
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="berth-loader", daemon=True)

    def watch(self) -> None:
        """From now on, and loading first if that is still to do."""
        self._watcher.start()

    def close(self) -> None:
        self._stopping.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def refresh(self, only: Releases | None = None) -> None:
        self._prepare(only)
        self.stage()
        self.commit()

    def prepare_if_settled(self, only: Releases | None = None) -> Fingerprints | None:
        """Loads what is new, and returns what would then serve."""
        is_first = not self.catalog.has_started
        try:
            if not is_first and self._repository.is_absent():
                return None
            self._prepare(only, self._removals.unsettled(e.reference for e in self.catalog.entries))
            for name in self._removals.disturbed() & self.catalog.routes.keys():
                self._prepared[0][name] = self.catalog.routes[name]
        except OSError as error:
            logger.error("Cannot read the repository, so nothing changes: %s", error)
            if not is_first:
                return None
        return _fingerprints(self._prepared[0])

    def serving(self) -> tuple[Releases, Fingerprints]:
        routes = self.catalog.routes
        return {name: _release_of(route) for name, route in routes.items()}, _fingerprints(routes)

    def stage(
        self, disputed: Collection[str] = (), is_due: Callable[[], bool] = lambda: True
    ) -> None:
        """What was prepared serves once it is due, but for the names that workers disagree on."""
        prepared, failures = self._prepared
        before = self.catalog.routes
        self._replaced = before if self.catalog.has_started else None
        routes = {name: route for name, route in prepared.items() if name not in disputed}
        routes |= {name: route for name, route in before.items() if name in disputed}
        serving = _entries(routes)
        held = (entry.reference for entry in _entries(prepared) if entry not in serving)
        failures = dict.fromkeys(held, Failure("another worker has not loaded it")) | failures
        self.catalog.stage(routes, {ref: f.cause for ref, f in failures.items()}, is_due)
        for reference, failure in failures.items():
            if failure.cause != self._failures.get(reference, Failure("")).cause:
                logger.error("Cannot serve %s: %s", reference, failure.cause)
        self._failures = failures

    def commit(self) -> None:
        self.catalog.drop_replaced()
        before, self._replaced, routes = self._replaced, None, self.catalog.routes
        for name, route in routes.items():
            said = _describe(route)
            if said != _describe((before or {}).get(name, Route())) and (before or route.trial):
                logger.info("%s: %s", name, said)
        after = {entry.reference: entry for entry in _entries(routes)}
        were_live = {route.live for route in (before or {}).values()}
        for old in _entries(before or {}):
            if old.reference not in after:
                logger.info("Retired %s", old.reference)
                if old in were_live and old.version == routes.get(old.name, Route()).previous:
                    self.retired.keep(old)
                else:
                    self.retired.unload(old)
            elif after[old.reference] is not old:
                logger.warning(
                    "Replaced %s: the repository now holds another export", old.reference
                )
                self.retired.unload(old)

    def free_retired(self) -> None:
        self.retired.free(self.catalog.routes)

    def _prepare(self, only: Releases | None, unsettled: Collection[str] = ()) -> None:
        serving = self.catalog.routes
        known = [*_entries(serving), *_entries(self._prepared[0])]
        lineup = Lineup(
            self._opener, self._cache, self.retired, known, self._failures, trials=self._trials
        )
        wanted = self._wanted or [Reference(name) for name in only or self._repository.names()]
        routes = {name: route for name, route in serving.items() if name in unsettled}
        names = dict.fromkeys(reference.name for reference in wanted)
        # A rollback must get the standby before another name's load makes room.
        first = self.retired.standby and self.retired.standby.name
        for name in sorted(names, key=lambda name: name != first):
            if self._stopping.is_set():
                return
            if name not in routes and (only is None or name in only):
                versions = {reference.version for reference in wanted if reference.name == name}
                routes[name] = lineup.route(
                    name, versions, serving.get(name, Route()), only[name] if only else None
                )
        self._prepared = routes, lineup.failures

    def _watch(self) -> None:
        if not self.catalog.has_started:
            self._poll()
        while self._polls.tick and not self._stopping.wait(self._polls.tick):
            if self._polls.is_due():
                self._poll()

    def _poll(self) -> None:
        if self.prepare_if_settled() is not None:
            self.stage()
            self.commit()
        self.free_retired()


def _entries(routes: Mapping[str, Route]) -> dict[Entry, None]:
    return dict.fromkeys(entry for route in routes.values() for entry in route.entries)


def _release_of(route: Route) -> Release:
    history = tuple(entry.version for entry in reversed(route.lineage))
    return Release(history, (), route.trial.version if route.trial else None, route.share)


def _describe(route: Route) -> str:
    release = _release_of(route)
    trial = f", and {release.trial} is a {release.describe_trial()}" if release.trial else ""
    return f"version {release.live} is live{trial}" if release.live else "no version is live"


def _fingerprints(routes: Mapping[str, Route]) -> Fingerprints:
    return {
        name: frozenset([repr(_release_of(route)), *(e.fingerprint for e in route.entries)])
        for name, route in routes.items()
    }
