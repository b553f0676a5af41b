"""Routes, and the pure function that derives a model's route from its release."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from berth.repository.layout import Reference
from berth.repository.manifest import Manifest
from berth.repository.releases import Release
from berth.tasks import TASKS, AnyTask

_MISSING = "it is not in the repository"


def fingerprint(reference: Reference, manifest: Manifest) -> str:
    """Identifies an export, since another one may later take the same name and number."""
    return f"{reference} {hashlib.sha256(manifest.model_dump_json().encode()).hexdigest()}"


@dataclass(frozen=True)
class Entry:
    """One exported version, in memory or not. Entries are equal if their fingerprints are."""

    fingerprint: str
    reference: Reference = field(compare=False)
    manifest: Manifest = field(compare=False, repr=False)
    manifest_state: object = field(compare=False, repr=False, default=None)
    """The state of the manifest's file when it was read."""

    @property
    def name(self) -> str:
        return self.reference.name

    @property
    def version(self) -> int:
        return self.reference.version or 0

    @property
    def task(self) -> type[AnyTask]:
        return TASKS[self.manifest.task]


@dataclass(frozen=True)
class Route:
    """The versions that serve one model name."""

    live: Entry | None = None
    trial: Entry | None = None
    share: float = 0.0
    """The trial's share of the requests: above 0 for a canary, and 0 for a shadow."""
    pinned: tuple[Entry, ...] = ()
    """The versions named by `--model NAME@VERSION`, oldest first."""
    previous: int | None = None
    """The version that a promotion replaced, which is worth keeping for a rollback."""
    labels: frozenset[str] = frozenset()
    """The labels of all the name's versions in the repository, served or not."""
    reachable: tuple[int, ...] = ()
    """The versions in the repository that `NAME@VERSION` loads on demand, unless they serve."""
    failures: Mapping[Reference, str] = field(default_factory=dict)
    """Why each version that should serve cannot."""

    @property
    def entries(self) -> list[Entry]:
        return list(dict.fromkeys(filter(None, [self.live, *self.pinned, self.trial])))


@dataclass(frozen=True)
class Listing:
    """What the repository holds for one model name."""

    release: Release = field(default_factory=Release)
    versions: Mapping[int, Entry | str] = field(default_factory=dict)
    """Each version that could serve, or why its manifest cannot be read."""
    labels: frozenset[str] = frozenset()
    present: tuple[int, ...] = ()
    exists: bool = True
    error: str = ""
    """Why the model's folder or its release cannot be read."""


@dataclass(frozen=True)
class Policy:
    """The server's options that bear on which versions it serves."""

    wanted: Sequence[Reference] = ()
    """The values of `--model`. Empty means every model's release."""
    poll_interval: float = 0.0
    memory_budget: int = 0
    """Each worker's budget in bytes. With one, versions load on demand, after they go live."""
    remote: bool = False
    """Whether another server, Triton, holds the weights."""
    trials: bool = True
    """Whether to serve canaries and shadows."""

    def follows(self, name: str) -> bool:
        """Whether the name's release is served, and not just pinned versions of it."""
        return not self.wanted or Reference(name) in self.wanted

    def pins(self, name: str) -> list[int]:
        return sorted({each.version for each in self.wanted if each.name == name and each.version})


def desired_route(
    name: str,
    listing: Listing,
    policy: Policy,
    current: Route,
    failed: Mapping[str, str],
    intact: Set[int],
) -> Route:
    """The route that `name` should have, assuming that every version not in `failed` loads.

    `failed` maps fingerprints to causes. `intact` has the versions that have served. A new
    version that fails falls back to an older one, but never to one older than an intact version.
    """
    if listing.error:
        return replace(current, failures={Reference(name): listing.error})
    release, failures = listing.release, dict[Reference, str]()
    serving = {entry.version: entry for entry in current.entries}
    unpromoted = {*release.published, *release.unreadable}

    def entry_for(version: int) -> Entry | None:
        """A version's entry in the repository, or if that is broken, the entry serving now."""
        kept = serving.get(version)
        found = listing.versions.get(version, kept or _MISSING)
        if isinstance(found, Entry) and found.fingerprint not in failed:
            return found
        cause = found if isinstance(found, str) else failed[found.fingerprint]
        if kept and kept != found:
            cause = f"its files have changed, so it stays as it was loaded: {cause}"
        failures[Reference(name, version)] = cause
        return kept

    def first_usable(versions: Sequence[int]) -> Entry | None:
        """The first version that has not failed, stopping at an intact one.

        If there is none, the current live version stays.
        """
        for version in versions:
            entry = entry_for(version)
            if entry and entry.manifest.staged and version in unpromoted:
                continue  # Its manifest arrived after the release was read.
            if entry and entry.fingerprint not in failed:
                return entry
            # After a rollback, every version that has served here may be out of the release.
            if version in intact or (intact and intact.isdisjoint(versions)):
                break
        return current.live if versions else None  # Their files may be half copied.

    pinned = tuple(filter(None, map(entry_for, policy.pins(name))))
    route = Route(pinned=pinned, labels=listing.labels, failures=failures)
    if not policy.follows(name):
        return replace(route, live=first_usable([entry.version for entry in reversed(pinned)]))

    candidates = release.candidates
    if policy.remote and current.live:
        # Triton replicas may hold different versions, so switch only on a promotion or restart.
        now = current.live.version
        is_promoted = release.history and now not in unpromoted
        candidates = list(reversed(release.history)) if is_promoted else [now]
        skipped = unpromoted - {now}
        failures |= {ref: why for ref, why in current.failures.items() if ref.version in skipped}
    elif not listing.exists:
        failures[Reference(name)] = _MISSING
    released_pins = [entry.version for entry in reversed(pinned) if not entry.manifest.staged]
    live = first_usable(candidates) or first_usable(released_pins)
    route = replace(route, live=live, previous=release.replaced_by_promotion)
    route = replace(route, reachable=listing.present)

    if policy.trials and live and release.trial and release.trial != live.version:
        trial = entry_for(release.trial)
        if trial and trial.fingerprint not in failed:
            return replace(route, trial=trial, share=release.share)
    return route
