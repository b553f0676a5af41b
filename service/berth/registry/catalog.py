"""Resolves model names against the current routes, and reports what serves and what failed."""

import fnmatch
import hashlib
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Generic, Literal

from berth.errors import (
    BackendUnavailableError,
    InvalidRequestError,
    ModelNotFoundError,
    NotReadyError,
    WrongTaskError,
    clip,
)
from berth.registry.controller import DesiredState, RoutingTable
from berth.registry.routes import Entry, Policy, Route
from berth.registry.store import ModelT, Store
from berth.repository.layout import Reference
from berth.repository.manifest import Manifest
from berth.tasks import TASKS, AnyTask

Role = Literal["live", "canary", "shadow", "pinned"]

_MOST_LISTED = 100
_NO_ROUTE = Route()


class Catalog(Generic[ModelT]):
    """A view of the routes in effect, which any thread may read.

    The reconciler replaces `desired` whole, so a reader never sees half of a switch.
    """

    def __init__(self, policy: Policy, store: Store[ModelT], generation: Sequence[int]) -> None:
        self._wanted, self._store, self._generation = policy.wanted, store, generation
        self.desired = DesiredState()

    @property
    def _table(self) -> RoutingTable | None:
        desired = self.desired
        if desired.proposed and self._generation[0] >= desired.proposed.generation:
            return desired.proposed
        return desired.current

    def reaches(self, name: str) -> bool:
        """Whether a model of this name would be in the catalog, if there were one."""
        return True

    @property
    def has_started(self) -> bool:
        return self._table is not None

    @property
    def routes(self) -> Mapping[str, Route]:
        return table.routes if (table := self._table) else {}

    @property
    def entries(self) -> list[Entry]:
        """The versions that serve, by name and then oldest first."""
        serving = [entry for route in self.routes.values() for entry in self._roles(route)]
        return sorted(serving, key=lambda entry: (entry.name, entry.version))

    @property
    def failures(self) -> dict[Reference, str]:
        return {ref: why for route in self.routes.values() for ref, why in route.failures.items()}

    def is_available(self, entry: Entry) -> bool:
        """Whether a version can answer: its backend is available, and its load has not failed."""
        model = self._store.model_of(entry)
        return model.session.available if model else not self._store.has_failed(entry)

    def roles(self) -> list[tuple[Reference, Role, float]]:
        """Each version that serves, with its role and its share of its name's requests."""
        roles = map(self._roles, self.routes.values())
        return [(entry.reference, *role) for each in roles for entry, role in each.items()]

    def role_of(self, entry: Entry) -> tuple[Role | None, float]:
        return self._roles(self.routes.get(entry.name, _NO_ROUTE)).get(entry, (None, 0))

    def _roles(self, route: Route) -> dict[Entry, tuple[Role, float]]:
        roles: dict[Entry, tuple[Role, float]] = dict.fromkeys(route.pinned, ("pinned", 0.0))
        share = route.share if route.trial and self.is_available(route.trial) else 0.0
        if route.trial:
            roles[route.trial] = "canary" if route.share else "shadow", share
        if route.live:
            roles[route.live] = "live", 1 - share
        return {entry: role for entry, role in roles.items() if not self._store.has_failed(entry)}

    def labels_of(self, name: str) -> frozenset[str]:
        """The labels that any version of the name has."""
        return self.routes.get(name, _NO_ROUTE).labels

    def shadow_of(self, model: ModelT) -> Entry | None:
        route = self.routes.get(model.reference.name, _NO_ROUTE)
        if route.trial and not route.share and route.live:
            return route.trial if route.live.reference == model.reference else None
        return None

    def check_ready(self) -> None:
        if not self.has_started:
            raise NotReadyError("the models are loading")
        # Canaries and shadows do not affect readiness: requests avoid them when they are
        # unavailable. Nor does a failed on-demand load, or one request could take every replica
        # out of service.
        routes = self.routes
        live = [route.live for route in routes.values() if route.live]
        needed = [*live, *(entry for route in routes.values() for entry in route.pinned)]
        served = {*(Reference(entry.name) for entry in live), *(e.reference for e in needed)}
        why = "/v1/models says why." if self.failures else "No version is live: see berth models."
        if missing := [str(wanted) for wanted in self._wanted if wanted not in served]:
            raise NotReadyError(f"not loaded: {', '.join(missing)}. {why}")
        if not needed:
            raise NotReadyError(f"no model is loaded. {why}")
        unavailable = [e for e in needed if self._store.model_of(e) and not self.is_available(e)]
        if unavailable and (self._wanted or unavailable == needed):
            raise BackendUnavailableError(
                f"the backend of {unavailable[0].reference} is unavailable"
            )

    def find(self, wanted: str) -> ModelT:
        """The loaded model that `wanted` means, for a caller in this process. It loads nothing."""
        entry = self.numbered(wanted) or self.choose(wanted, routing_key=None)
        if not (model := self._store.model_of(entry)):
            raise NotReadyError(f"{entry.reference} is loaded only on demand")
        return model

    def numbered(self, wanted: str) -> Entry | None:
        """The routed version that `NAME@VERSION` means."""
        route = self.routes.get(wanted.partition("@")[0], _NO_ROUTE)
        return next((entry for entry in route.entries if str(entry.reference) == wanted), None)

    def choose(self, wanted: str, routing_key: str | None) -> Entry:
        """The version that a name or a source id means. A `routing_key` of None skips a canary."""
        routes = self.routes
        route = routes.get(wanted)
        if not route:
            sourced = [e for e in self.entries if e.manifest.source.id == wanted]
            if live := [e for e in sourced if e == routes.get(e.name, _NO_ROUTE).live]:
                route = routes[_only(live, f"{clip(wanted)} is the source of").name]
            elif pinned := [e for e in sourced if e in routes.get(e.name, _NO_ROUTE).pinned]:
                return _only(pinned, f"{clip(wanted)} is the source of")
        if route and route.live:
            canary = route.trial if route.share and routing_key is not None else None
            if canary and _draw(canary, routing_key) < route.share and self.is_available(canary):
                return canary
            return route.live
        for reference, cause in self.failures.items():
            if wanted in (reference.name, str(reference)):
                raise NotReadyError(f"{reference} is not loaded: {cause}")
        if route:
            raise ModelNotFoundError(
                f"{wanted} has no live version. Ask for {wanted}@VERSION, or run berth promote."
            )
        known = _listed([str(entry.reference) for entry in self.entries])
        raise ModelNotFoundError(f"there is no model {clip(wanted)!r}. Models: {known}.")

    def name_for(self, task: type[AnyTask]) -> str:
        """The only model that fits `task`, for a request that names none."""
        live = [route.live for route in self.routes.values() if route.live]
        if fitting := [entry for entry in live if not task.why_unsupported(entry.manifest)]:
            return _only(fitting, "this request fits").name
        self.check_ready()
        known = _listed([f"{entry.name} ({entry.manifest.task})" for entry in live])
        raise ModelNotFoundError(f"no {task.name} model is loaded. Models: {known}.")


class RestrictedCatalog(Catalog[ModelT]):
    """The part of a catalog whose model names match any of some glob patterns.

    Every answer comes from `_table`, so here the other models do not exist.
    """

    def __init__(self, whole: Catalog[ModelT], patterns: Iterable[str]) -> None:
        self._whole, self._store = whole, whole._store
        self._patterns = [re.compile(fnmatch.translate(pattern)) for pattern in patterns]
        self._wanted = [wanted for wanted in whole._wanted if self.reaches(wanted.name)]
        self._cached: tuple[RoutingTable | None, RoutingTable | None] = None, None
        """The whole catalog's latest table, and this one's part of it."""

    @property
    def _table(self) -> RoutingTable | None:
        whole, (source, table) = self._whole._table, self._cached
        if whole and whole is not source:
            routes = {name: route for name, route in whole.routes.items() if self.reaches(name)}
            self._cached = whole, (table := replace(whole, routes=routes))
        return table

    def reaches(self, name: str) -> bool:
        return any(pattern.match(name) for pattern in self._patterns)

    def check_ready(self) -> None:
        # A key whose patterns match no model must not get "not ready": a retry would not help.
        if not self.has_started or self.routes or self._wanted:
            super().check_ready()


def check_fits(task: type[AnyTask], name: str, manifest: Manifest) -> None:
    if reason := task.why_unsupported(manifest):
        raise WrongTaskError(
            f"{name} {reason} Use /v1/{TASKS[manifest.task].route}.", field="model"
        )


def _draw(canary: Entry, routing_key: str | None) -> float:
    """A number in [0, 1), fixed by the routing key and canary so that replicas agree.

    It is random if there is no routing key.
    """
    if not routing_key:
        return random.random()
    text = f"{canary.reference} {routing_key}".encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(text).digest()[:6]) / 2**48


def _only(entries: list[Entry], context: str) -> Entry:
    """Returns the newest version. Raises if the entries belong to several models."""
    if entries[0].name != entries[-1].name:
        names = _listed(list(dict.fromkeys(entry.name for entry in entries)))
        raise InvalidRequestError(f"{context} several models. Name one of: {names}.", field="model")
    return entries[-1]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more or "none"
