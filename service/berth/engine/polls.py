"""When to look at the repository again, and when to believe what is there."""

import time
from collections.abc import Iterable
from contextlib import suppress

from berth.repository.layout import RELEASE_FILE, Reference, Repository, file_state

_GLANCE_SECONDS = 0.25


class Polls:
    """Every `interval`, and at once after a promotion or a rollback. With 0, never."""

    def __init__(self, repository: Repository, interval: float) -> None:
        self._repository, self._interval = repository, interval
        self.tick = min(interval, _GLANCE_SECONDS)
        """How often to ask."""
        self._polled = self._glanced = time.monotonic()
        self._decisions = self._glance()

    def is_due(self) -> bool:
        now = time.monotonic()
        if not self._interval or now - self._glanced < self.tick:
            return False
        self._glanced, earlier, self._decisions = now, self._decisions, self._glance()
        if self._decisions == earlier and now - self._polled < self._interval:
            return False
        self._polled = now
        return True

    def _glance(self) -> object:
        with suppress(OSError):  # The poll reports it.
            paths = self._repository.root.glob(f"*/{RELEASE_FILE}")
            return {path: file_state(path) for path in paths}
        return None


class Removals:
    """A copy in progress looks like a removal, so that counts only once nothing changes."""

    def __init__(self, repository: Repository, interval: float) -> None:
        self._repository, self._interval = repository, interval
        self._seen: object = None
        self._since = 0.0
        self._lost: set[Reference] = set()

    def unsettled(self, serving: Iterable[Reference]) -> set[str]:
        """The names that have lost a version, if it is too soon to believe that."""
        self._lost = self._missing(serving)
        repository, seen, names = self._repository, None, {each.name for each in self._lost}
        with suppress(PermissionError):
            if names:
                seen = {
                    (name, version): repository.file_states(name, version)
                    for name in repository.names()
                    for version in repository.versions(name)
                }
        if seen != self._seen:
            self._seen, self._since = seen, time.monotonic()
            return names
        # A promotion brings a poll forward, which proves less.
        return names if time.monotonic() - self._since < self._interval / 2 else set()

    def lost_since(self, serving: Iterable[Reference]) -> set[str]:
        """The names that have lost a version since `unsettled` looked."""
        return {each.name for each in self._missing(serving) - self._lost}

    def forget(self) -> None:
        """The end of a deletion looks like the start of a copy, and must not confirm it."""
        self._seen = None

    def _missing(self, serving: Iterable[Reference]) -> set[Reference]:
        with suppress(PermissionError):  # Loading reports it, for the one model that it concerns.
            versions = self._repository.versions
            return {each for each in serving if each.version not in versions(each.name)}
        return set()
