"""When to look at the repository again, and when to believe what is there."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from berth.repository.layout import LEDGER_FILE, RELEASE_FILE, Reference, Repository, file_state

_GLANCE_SECONDS = 0.25


class Polls:
    """Every `interval`, and at once after a promotion or a rollback. With 0, never."""

    def __init__(self, repository: Repository, interval: float) -> None:
        self._repository, self._interval = repository, interval
        self.tick = min(interval, _GLANCE_SECONDS)
        """How often to ask."""
        self._polled = self._glanced = time.monotonic()
        self._decisions = _release_files(repository)

    def is_due(self) -> bool:
        now = time.monotonic()
        if not self._interval or now - self._glanced < self.tick:
            return False
        self._glanced, earlier = now, self._decisions
        self._decisions = _release_files(self._repository)
        if self._decisions == earlier and now - self._polled < self._interval:
            return False
        self._polled = now
        return True


class Removals:
    """A copy in progress looks like a removal, so that counts only once nothing changes."""

    def __init__(self, repository: Repository, interval: float) -> None:
        self._repository, self._interval = repository, interval
        self._seen: object = None
        self._since = 0.0
        self._released = set(_release_files(repository))
        self._watched: dict[Path, object] = {}

    def unsettled(self, serving: Iterable[Reference]) -> set[str]:
        """The names that have lost a version or their release, if it is too soon to believe it."""
        repository = self._repository
        folders = (repository.version_folder(each.name, each.version or 0) for each in serving)
        released = set(_release_files(repository))
        self._watched = {path: file_state(path) for path in (*folders, *self._released, *released)}
        names = {path.parent.name for path, state in self._watched.items() if not state}
        if (seen := self._files() if names else None) != self._seen:
            self._seen, self._since = seen, time.monotonic()
        # A promotion brings a poll forward, which proves less.
        elif time.monotonic() - self._since >= self._interval / 2:
            names = set()
        self._released = released | (self._released if names else set())
        return names

    def disturbed(self) -> set[str]:
        """The names whose folders or release have changed since `unsettled` looked."""
        return {path.parent.name for path, was in self._watched.items() if file_state(path) != was}

    def _files(self) -> dict[object, object]:
        repository = self._repository
        # By the ledger, the start of a copy differs from the end of a deletion.
        files: dict[object, object] = {LEDGER_FILE: file_state(repository.root / LEDGER_FILE)}
        for name in repository.names():
            with suppress(PermissionError):  # Loading reports it.
                files |= {
                    (name, version): repository.file_states(name, version)
                    for version in repository.versions(name)
                }
        return files


def _release_files(repository: Repository) -> dict[Path, object]:
    with suppress(OSError):  # The poll reports it.
        return {path: file_state(path) for path in repository.root.glob(f"*/{RELEASE_FILE}")}
    return {}
