"""Decides which versions serve. A server has one controller, however many workers it has.

Each worker repeatedly sends a `StoreReport` and gets the latest `DesiredState` back. The
controller never calls a worker, so it cannot be blocked by one.
"""

import logging
import threading
import time
from collections.abc import Iterable, Mapping, MutableSequence
from dataclasses import dataclass, field, replace

from berth.registry.routes import Entry, Policy, Route, desired_route
from berth.registry.watcher import Watcher, version_files
from berth.repository.layout import Reference, Repository
from berth.repository.releases import Release

logger = logging.getLogger(__name__)

STANDBY_SECONDS = 600.0


@dataclass(frozen=True)
class RoutingTable:
    """Every name's route. It takes effect when the shared generation number reaches its own."""

    generation: int
    routes: Mapping[str, Route]


@dataclass(frozen=True)
class DesiredState:
    """What the controller wants of every worker."""

    revision: int = 0
    current: RoutingTable | None = None
    """The routes in effect, or None until the first versions have loaded."""
    proposed: RoutingTable | None = None
    """The next routes. They take effect once every worker reports that it holds them."""
    preload: tuple[Entry, ...] = ()
    """Versions that every worker must load before they can be proposed."""
    standby: Entry | None = None
    """The version to keep in memory for a rollback, in the workers that have it."""

    @property
    def routes(self) -> Mapping[str, Route]:
        return self.current.routes if self.current else {}

    @property
    def is_settled(self) -> bool:
        return bool(self.current and not self.proposed and not self.preload)

    @property
    def wanted(self) -> list[Entry]:
        """The versions that serve, or are about to."""
        proposed = self.proposed.routes if self.proposed else {}
        return list(dict.fromkeys([*_entries(self.routes), *_entries(proposed), *self.preload]))


@dataclass(frozen=True)
class StoreReport:
    """The state of a worker's store. Versions are given by their fingerprints."""

    revision: int = 0
    """The revision of the desired state that the worker holds."""
    loaded: frozenset[str] = frozenset()
    loading: frozenset[str] = frozenset()
    failed: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class Follower:
    """A process that follows the controller: a worker, or the only process of a server."""

    index: int
    report: StoreReport = field(default_factory=StoreReport)
    is_admitted: bool = False
    """Whether it may take requests. Only admitted workers can delay or prevent a switch."""
    is_blocked: bool = False
    """Whether it has failed to load a version that the others serve."""


class Controller:
    """Turns the repository's listings and the workers' reports into the desired state.

    `generation` is one number that all workers read, so that they switch at one instant.
    """

    def __init__(
        self, repository: Repository, policy: Policy, generation: MutableSequence[int]
    ) -> None:
        self._repository, self._policy, self._generation = repository, policy, generation
        self.watcher = Watcher(repository, policy)
        self.desired = DesiredState()
        self.followers: list[Follower] = []
        """The workers. The supervisor adds and removes them, and needs no lock for it."""
        self._lock = threading.Lock()
        self._reports: list[StoreReport] = []
        self._intact: dict[str, set[int]] = {}
        """For each name, the versions that have served and were intact. See `desired_route`."""
        self._files_at_start: dict[Reference, object] = {}
        self._standby: Entry | None = None
        self._standby_since = 0.0

    def sync(self, follower: Follower, report: StoreReport) -> DesiredState | None:
        """Takes a worker's report, and returns the desired state if the worker's is older."""
        follower.report = report
        with self._lock:
            followers = list(self.followers)
            admitted = [each.report for each in followers if each.is_admitted]
            reports = (self.desired.current and admitted) or [each.report for each in followers]
            has_polled = self.watcher.poll(_entries(self.desired.routes))
            # Between polls, only a load that the routes depend on can change them.
            awaits_loads = self._policy.memory_budget or not self.desired.is_settled
            if reports and (has_polled or (awaits_loads and reports != self._reports)):
                self._reports = reports
                self._decide()
            if not follower.is_admitted:
                self._admit(follower, admitted or [report])
            return None if report.revision == self.desired.revision else self.desired

    def fingerprints_in_use(self) -> set[str]:
        reports = [follower.report for follower in list(self.followers)]
        held = (report.loaded | report.loading for report in reports)
        return {entry.fingerprint for entry in self.desired.wanted}.union(*held)

    def _decide(self) -> None:
        """Advances a switch by one step: preload, propose, or put into effect."""
        earlier = self.desired
        current, proposed = earlier.current, earlier.proposed
        routes, preload = self._next_routes(earlier.routes)
        if (
            proposed
            and proposed.routes == routes
            and all(report.revision >= proposed.generation for report in self._reports)
        ):
            self._switch(proposed)
            current, proposed = proposed, None
            routes, preload = self._next_routes(current.routes)
        if preload and not current:
            # The first table waits for every model, so that a ready server has them all.
            proposed, preload = None, (*_entries(routes), *preload)
        elif current and routes == current.routes:
            proposed = None
        elif not proposed or proposed.routes != routes:
            proposed = RoutingTable(earlier.revision + 1, routes)
        if current:
            self._expire_standby(current.routes, {*preload} - {*earlier.preload})
        desired = DesiredState(earlier.revision, current, proposed, preload, self._standby)
        if desired != earlier:
            self.desired = replace(desired, revision=earlier.revision + 1)

    def _next_routes(
        self, current: Mapping[str, Route]
    ) -> tuple[dict[str, Route], tuple[Entry, ...]]:
        """The routes that can serve now, and the versions that the other names are waiting for."""
        failed = {key: cause for report in self._reports for key, cause in report.failed.items()}
        self._note_intact(current, failed)
        routes, preload = {}, list[Entry]()
        for name, listing in sorted(self.watcher.listings.items()):
            route, intact = current.get(name, Route()), self._intact.get(name, set())
            desired = desired_route(name, listing, self._policy, route, failed, intact)
            new = [entry for entry in desired.entries if entry not in route.entries]
            if self._policy.memory_budget or all(map(self._is_loaded_everywhere, new)):
                routes[name] = desired
                continue
            preload += new
            if name in current:
                routes[name] = route
        return routes, tuple(preload)

    def _is_loaded_everywhere(self, entry: Entry) -> bool:
        return all(entry.fingerprint in report.loaded for report in self._reports)

    def _note_intact(self, routes: Mapping[str, Route], failed: Mapping[str, str]) -> None:
        """Notes the versions that must not fall back to older ones if they fail to load."""
        self._intact = {name: self._intact.get(name, set()) for name in routes}
        for entry in _entries(routes):
            is_intact = any(entry.fingerprint in report.loaded for report in self._reports)
            if entry.fingerprint in failed and entry.reference in self._files_at_start:
                # It was live at start and never loaded. If its files have changed since, a copy
                # is the likely cause, and not a bad version.
                files = self._files_at_start.pop(entry.reference)
                is_intact |= files != version_files(self._repository, entry.reference)
            if is_intact:
                self._intact[entry.name].add(entry.version)

    def _switch(self, table: RoutingTable) -> None:
        before, routes, policy = self.desired.routes, table.routes, self._policy
        if policy.memory_budget and not self.desired.current:
            lives = (route.live.reference for route in routes.values() if route.live)
            self._files_at_start = {ref: version_files(self._repository, ref) for ref in lives}
        self._generation[0] = table.generation
        _log_changes(before, routes)
        # With Triton, a standby would save no load time.
        if not (policy.memory_budget or policy.remote):
            for old in filter(None, (route.live for route in before.values())):
                if _is_rollback_target(old, routes):
                    self._standby, self._standby_since = old, time.monotonic()

    def _expire_standby(self, routes: Mapping[str, Route], starting: Iterable[Entry]) -> None:
        """Ends the standby when it is old, useless, or another version is about to load."""
        # Ignore retries, or one broken version would end every standby.
        needs_room = any(
            entry.reference not in routes.get(entry.name, Route()).failures
            for entry in starting
            if entry != self._standby
        )
        is_old = time.monotonic() - self._standby_since >= STANDBY_SECONDS
        if self._standby and (
            needs_room or is_old or not _is_rollback_target(self._standby, routes)
        ):
            self._standby = None

    def _admit(self, follower: Follower, others: Iterable[StoreReport]) -> None:
        """Lets a worker take requests once it can answer for every version that `others` can."""
        report, current = follower.report, self.desired.current
        if current and report.revision < current.generation:
            return
        needed = () if self._policy.memory_budget else _entries(self.desired.routes)
        missing = {entry.fingerprint for entry in needed} - report.loaded
        missing.difference_update(*(other.failed for other in others))
        follower.is_admitted = not missing
        causes = [cause for key, cause in report.failed.items() if key in missing]
        if causes and not follower.is_blocked:
            follower.is_blocked = True
            logger.error(
                "Worker %d waits until it can load the same models: %s", follower.index, causes[0]
            )


def _entries(routes: Mapping[str, Route]) -> Iterable[Entry]:
    return (entry for route in routes.values() for entry in route.entries)


def _is_rollback_target(entry: Entry, routes: Mapping[str, Route]) -> bool:
    route = routes.get(entry.name, Route())
    is_serving = any(other.version == entry.version for other in route.entries)
    return route.previous == entry.version and not is_serving


def _log_changes(before: Mapping[str, Route], after: Mapping[str, Route]) -> None:
    for name, route in after.items():
        old = before.get(name, Route())
        for reference, cause in route.failures.items():
            if cause != old.failures.get(reference):
                logger.error("Cannot serve %s: %s", reference, cause)
        if _describe(route) != _describe(old) and (before or route.trial):
            logger.info("%s: %s", name, _describe(route))
    serving = {entry.reference: entry for entry in _entries(after)}
    for entry in _entries(before):
        if entry.reference not in serving:
            logger.info("Retired %s", entry.reference)
        elif serving[entry.reference] != entry:
            logger.warning("Replaced %s: the repository now holds another export", entry.reference)


def _describe(route: Route) -> str:
    if not route.live:
        return "no version is live"
    kind = Release(share=route.share).describe_trial()
    trial = f", and {route.trial.version} is a {kind}" if route.trial else ""
    return f"version {route.live.version} is live{trial}"
