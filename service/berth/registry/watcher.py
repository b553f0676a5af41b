"""Polls the repository, and distinguishes a deletion from a copy in progress."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from berth.errors import BerthError, first_line
from berth.registry.routes import Entry, Listing, Policy, fingerprint
from berth.repository.labels import labels_of_versions
from berth.repository.layout import (
    LEDGER_FILE,
    MANIFEST_FILE,
    RELEASE_FILE,
    Reference,
    Repository,
    file_state,
)
from berth.repository.manifest import read_manifest
from berth.repository.releases import Release, read_release
from berth.tasks import TASKS

logger = logging.getLogger(__name__)

_RELEASE_CHECK_SECONDS = 0.25


def read_entry(repository: Repository, reference: Reference, earlier: object = None) -> Entry:
    """Reads a version's manifest, unless `earlier` is an entry read from the same file."""
    folder = repository.version_folder(reference.name, reference.version or 0)
    state = file_state(folder / MANIFEST_FILE)
    if isinstance(earlier, Entry) and earlier.manifest_state == state:
        return earlier
    manifest = read_manifest(folder)
    if manifest.task not in TASKS:
        raise BerthError(f"this Berth does not know the task {manifest.task}. Upgrade it.")
    return Entry(fingerprint(reference, manifest), reference, manifest, state)


def version_files(repository: Repository, reference: Reference) -> object:
    """A value that changes whenever one of the version's files does."""
    with suppress(OSError):
        return repository.file_states(reference.name, reference.version or 0)
    return None


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, BerthError) else first_line(error)


class Watcher:
    """Keeps a listing of each model, read every `poll_interval` and when a release changes."""

    def __init__(self, repository: Repository, policy: Policy) -> None:
        self._repository, self._policy = repository, policy
        self.listings: dict[str, Listing] = {}
        self._has_polled = False
        self._polled_at = self._checked_at = time.monotonic()
        self._releases = self._release_files()
        self._expected_releases = set(self._releases)
        self._files_at_deletion: object = None
        self._unchanged_since = 0.0

    def poll(self, serving: Iterable[Entry]) -> bool:
        """Reads the listings again if that is due, and returns whether it was."""
        if not self._is_due() and self._has_polled:
            return False
        self._has_polled, self._polled_at = True, time.monotonic()
        try:
            if not (self.listings and self._repository.is_absent()):
                self._read(serving)
        except OSError as error:
            logger.error("Cannot read the repository, so nothing changes: %s", error)
        return True

    def _is_due(self) -> bool:
        now, interval = time.monotonic(), self._policy.poll_interval
        if not interval or now - self._checked_at < min(interval, _RELEASE_CHECK_SECONDS):
            return False
        earlier, self._releases, self._checked_at = self._releases, self._release_files(), now
        return self._releases != earlier or now - self._polled_at >= interval

    def _read(self, serving: Iterable[Entry]) -> None:
        """Lists each model. A model whose files are missing or changing keeps its old listing."""
        repository, releases = self._repository, set(self._release_files())
        folders = (repository.version_folder(entry.name, entry.version) for entry in serving)
        watched = {p: file_state(p) for p in (*folders, *releases, *self._expected_releases)}
        held = {path.parent.name for path, state in watched.items() if not state}
        if self._is_deletion_confirmed(bool(held)):
            held = set()
        self._expected_releases = releases | (self._expected_releases if held else set())
        names = [reference.name for reference in self._policy.wanted] or repository.names()
        listings = {name: self._list(name) for name in dict.fromkeys(names)}
        held |= {path.parent.name for path, state in watched.items() if file_state(path) != state}
        self.listings = listings | {name: self.listings[name] for name in held & {*self.listings}}

    def _list(self, name: str) -> Listing:
        repository, earlier = self._repository, self.listings.get(name, Listing()).versions
        try:
            present = repository.versions(name)
            release = read_release(repository, name) if self._policy.follows(name) else Release()
            labels = labels_of_versions(repository, name)
        except (PermissionError, BerthError) as error:
            return Listing(error=cause_of(error))
        versions: dict[int, Entry | str] = {}
        needed = {*release.candidates, release.trial, *self._policy.pins(name)}
        for n in (version for version in present if version in needed):
            try:
                versions[n] = read_entry(repository, Reference(name, n), earlier.get(n))
            except Exception as error:  # One broken model must not stop the others.
                versions[n] = cause_of(error)
        return Listing(release, versions, labels, tuple(present), exists=bool(present))

    def _is_deletion_confirmed(self, is_anything_missing: bool) -> bool:
        """Whether two polls found identical files. A copy in progress looks like a deletion."""
        files = self._all_files() if is_anything_missing else None
        if files != self._files_at_deletion:
            self._files_at_deletion, self._unchanged_since = files, time.monotonic()
            return False
        # A promotion brings a poll forward, and two polls close together prove little.
        return time.monotonic() - self._unchanged_since >= self._policy.poll_interval / 2

    def _all_files(self) -> dict[object, object]:
        repository = self._repository
        # The ledger distinguishes the start of a copy from the end of a deletion.
        files: dict[object, object] = {LEDGER_FILE: file_state(repository.root / LEDGER_FILE)}
        for name in repository.names():
            with suppress(PermissionError):  # The name's listing reports it.
                files |= {
                    (name, version): repository.file_states(name, version)
                    for version in repository.versions(name)
                }
        return files

    def _release_files(self) -> dict[Path, object]:
        with suppress(OSError):  # The poll reports it.
            paths = self._repository.root.glob(f"*/{RELEASE_FILE}")
            return {path: file_state(path) for path in paths}
        return {}
