"""Keeps the catalog in step with the repository."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from berth.backends.base import Backend
from berth.backends.memory import release_free_memory
from berth.engine.catalog import Catalog
from berth.engine.model import LoadedModel, fingerprint, load_model
from berth.engine.peers import Peers
from berth.engine.settings import Settings
from berth.errors import BerthError, first_line
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import read_manifest

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 300


@dataclass(frozen=True)
class _Failure:
    cause: str
    files: object = None
    """The state of the version's files. A change to them is worth another try at once."""
    retry_at: float = 0.0

    def still_applies(self, files: object) -> bool:
        return files == self.files and time.monotonic() < self.retry_at


_Failures = dict[Reference, _Failure]
_Models = dict[Reference, LoadedModel]
Fingerprints = dict[str, frozenset[str]]
"""Of each name's versions."""


class Loader:
    """Serves the newest healthy version of every model, or only what is `wanted`.

    A version is loaded and warmed before the catalog names it. Requests hold on to their model,
    so the one it replaces goes when the last of them is answered.
    """

    def __init__(
        self,
        repository: Repository,
        backend: Backend,
        settings: Settings,
        wanted: Sequence[Reference],
        peers: Peers,
    ) -> None:
        self._repository, self._backend, self._settings = repository, backend, settings
        self._wanted, self._peers = wanted, peers
        self._failures: _Failures = {}
        self._prepared: tuple[_Models, _Failures] = {}, {}
        self._replaced: list[LoadedModel] = []
        self._retired: list[weakref.ref[LoadedModel]] = []
        self._last_seen: object = None
        self._stopping = threading.Event()
        self.catalog = Catalog(wanted)
        self.refresh(peers.serving)
        self._watcher = threading.Thread(target=self._watch, name="berth-loader", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._stopping.set()
        self._watcher.join()

    def refresh(self, only: Sequence[Reference] = ()) -> None:
        self._prepare(only)
        self.stage()
        self.commit()

    def prepare_if_settled(self, only: Sequence[Reference] = ()) -> Fingerprints | None:
        """Loads what is new, and returns what would then serve."""
        try:
            if not self._repository.is_absent() and self._is_settled():
                self._prepare(only)
                return _fingerprints(self._prepared[0].values())
        except OSError as error:
            logger.error("Cannot read the repository, so nothing changes: %s", error)
        return None

    def serving(self) -> Fingerprints:
        return _fingerprints(self.catalog.models)

    def stage(
        self, disputed: Collection[str] = (), is_due: Callable[[], bool] = lambda: True
    ) -> None:
        """What was prepared serves once it is due, but for the names that workers disagree on."""
        prepared, failures = self._prepared
        self._replaced = before = self.catalog.models
        models = [model for model in prepared.values() if model.name not in disputed]
        models += [model for model in before if model.name in disputed]
        held = (reference for reference, model in prepared.items() if model not in models)
        failures = dict.fromkeys(held, _Failure("another worker has not loaded it")) | failures
        self.catalog.stage(models, {ref: f.cause for ref, f in failures.items()}, is_due)
        self._log_failures(failures)

    def commit(self) -> None:
        self.catalog.drop_replaced()
        after = {model.reference: model for model in self.catalog.models}
        for old in self._replaced:
            if old.reference not in after:
                logger.info("Retired %s", old.reference)
            elif after[old.reference] is not old:
                logger.warning(
                    "Replaced %s: the repository now holds another export", old.reference
                )
            else:
                continue
            self._retired.append(weakref.ref(old))
        self._replaced = []

    def free_retired(self) -> None:
        if self._retired:
            gc.collect()  # The traceback of a failed request may still hold one.
            self._retired = [model for model in self._retired if model() is not None]
            release_free_memory()

    def _prepare(self, only: Sequence[Reference] = ()) -> None:
        before = {model.reference: model for model in self.catalog.models} | self._prepared[0]
        after: _Models = {}
        failures: _Failures = {}
        for wanted in only or self._wanted or map(Reference, self._repository.names()):
            serving = self.catalog.matching(str(wanted))[-1:]
            for reference in self._candidates(wanted, serving, failures):
                model = after.get(reference) or self._get(
                    reference, before.get(reference), failures
                )
                if model:
                    after[reference] = model
                    break
            else:
                # What is there may be half copied.
                if serving and wanted not in failures:
                    after[serving[0].reference] = serving[0]
        self._prepared = after, failures

    def _log_failures(self, failures: _Failures) -> None:
        for reference, failure in failures.items():
            if failure.cause != self._failures.get(reference, _Failure("")).cause:
                logger.error("Cannot serve %s: %s", reference, failure.cause)
        self._failures = failures

    def _watch(self) -> None:
        # Workers poll when their supervisor says so.
        seconds = self._settings.seconds_between_polls if self._peers.workers == 1 else 0
        while seconds and not self._stopping.wait(seconds):
            if self.prepare_if_settled() is not None:
                self.stage()
                self.commit()
            self.free_retired()

    def _is_settled(self) -> bool:
        """A copy in progress looks like a removal, so that counts only once nothing changes."""
        repository, seen = self._repository, None
        with suppress(PermissionError):  # `refresh` reports it, for the one model that it concerns.
            if any(m.version not in repository.versions(m.name) for m in self.catalog.models):
                seen = {
                    (name, version): repository.file_states(name, version)
                    for name in repository.names()
                    for version in repository.versions(name)
                }
        earlier, self._last_seen = self._last_seen, seen
        return seen in (None, earlier)

    def _candidates(
        self, wanted: Reference, serving: list[LoadedModel], failures: _Failures
    ) -> list[Reference]:
        """The versions to try for `wanted`, best first."""
        current = [model.reference for model in serving]
        if serving and wanted.version:
            return current
        if serving and self._settings.remote:  # Here the version changes only with a restart.
            failures |= {r: old for r, old in self._failures.items() if _is_later(r, current[0])}
            return current
        try:
            present = reversed(self._repository.versions(wanted.name))
        except PermissionError as error:
            failures[wanted] = _Failure(first_line(error))
            return current
        found = [Reference(wanted.name, v) for v in present if wanted.version in (None, v)]
        if not found:
            failures[wanted] = _Failure("it is not in the repository")
        return found

    def _get(
        self, reference: Reference, loaded: LoadedModel | None, failures: _Failures
    ) -> LoadedModel | None:
        """`loaded` goes on serving until another export stands in its folder, and loads."""
        name, version = reference.name, reference.version or 0
        folder, files = self._repository.version_folder(name, version), None
        with suppress(BerthError, OSError):
            # The manifest holds the checksums of all the other files.
            if loaded and (not folder.is_dir() or read_manifest(folder) == loaded.manifest):
                return loaded
        try:
            files = self._repository.file_states(name, version)
            if (earlier := self._failures.get(reference)) and earlier.still_applies(files):
                failures[reference] = earlier
                return loaded
            model = load_model(reference, folder, self._settings, self._backend, self._peers)
        except Exception as error:  # One broken model must not stop the others.
            cause = str(error) if isinstance(error, BerthError) else first_line(error)
            if loaded:
                cause = f"its files have changed, so it stays as it was loaded: {cause}"
            # Memory may come free, and Triton may come back, with no change to the files.
            retry_at = 0 if self._settings.remote else time.monotonic() + _RETRY_SECONDS
            failures[reference] = _Failure(cause, files, retry_at)
            return loaded
        release_free_memory()
        logger.info("Loaded %s (%s)", reference, model.describe())
        return model


def _fingerprints(models: Iterable[LoadedModel]) -> Fingerprints:
    found: Fingerprints = {}
    for model in models:
        own = fingerprint(model.reference, model.manifest)
        found[model.name] = found.get(model.name, frozenset()) | {own}
    return found


def _is_later(reference: Reference, than: Reference) -> bool:
    return reference.name == than.name and (reference.version or 0) > (than.version or 0)
