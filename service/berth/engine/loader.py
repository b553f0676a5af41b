"""Keeps the catalog in step with the repository."""

import ctypes
import gc
import logging
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from berth.engine.catalog import Catalog
from berth.engine.model import Model, load_model
from berth.engine.runtimes import Runtime
from berth.engine.settings import Settings
from berth.errors import BerthError, first_line
from berth.repository.layout import Reference, Repository

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 300


@dataclass(frozen=True)
class _Failure:
    cause: str
    files: object = None
    """The state of the version's files. A change to them is worth another try at once."""
    retry_at: float = field(default=0.0, compare=False)

    def holds_for(self, files: object) -> bool:
        return files == self.files and time.monotonic() < self.retry_at


class Loader:
    """Serves the newest healthy version of every model, or only what is `wanted`.

    A version is loaded and warmed before the catalog names it. Requests hold on to their model,
    so the one it replaces goes when the last of them is answered.
    """

    def __init__(
        self,
        repository: Repository,
        runtime: Runtime,
        settings: Settings,
        wanted: Sequence[Reference],
    ) -> None:
        self._repository, self._runtime, self._settings = repository, runtime, settings
        self._wanted = wanted
        self._failures: dict[Reference, _Failure] = {}
        self._retired: list[weakref.ref[Model]] = []
        self._stopping = threading.Event()
        self.catalog = Catalog(wanted)
        self.refresh()
        self._watcher = threading.Thread(target=self._watch, name="berth-loader", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._stopping.set()
        self._watcher.join()

    def refresh(self) -> None:
        before = {model.reference: model for model in self.catalog.models}
        after: dict[Reference, Model] = {}
        failures: dict[Reference, _Failure] = {}
        for wanted in self._wanted or map(Reference, self._repository.names()):
            for reference in self._candidates(wanted, failures):
                model = (
                    after.get(reference) or before.get(reference) or self._load(reference, failures)
                )
                if model:
                    after[reference] = model
                    break
        for reference, failure in failures.items():
            if failure != self._failures.get(reference):
                logger.error("Cannot serve %s: %s", reference, failure.cause)
        self._failures = failures
        self.catalog.replace(
            after.values(), {ref: failure.cause for ref, failure in failures.items()}
        )
        for reference in before.keys() - after.keys():
            logger.info("Retired %s", reference)
            self._retired.append(weakref.ref(before[reference]))

    def _watch(self) -> None:
        # Behind Triton, looking again is also how models load once it is there.
        seconds = self._settings.poll_interval or (self._runtime.remote and Settings.poll_interval)
        while seconds and not self._stopping.wait(seconds):
            try:
                # Removing models leaves the ledger, so a bare folder is a volume that is away.
                if any(self._repository.root.iterdir()):
                    self.refresh()
            except OSError as error:
                logger.error("Cannot read the repository, so nothing changes: %s", error)
            if self._retired:
                self._free_retired()

    def _free_retired(self) -> None:
        gc.collect()  # The traceback of a failed request may still hold one.
        self._retired = [model for model in self._retired if model() is not None]
        # glibc would keep a freed model's pages for itself.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def _candidates(
        self, wanted: Reference, failures: dict[Reference, _Failure]
    ) -> list[Reference]:
        """The versions to try for `wanted`, best first."""
        held = [model.reference for model in self.catalog.matching(str(wanted))][-1:]
        if held and wanted.version:
            return held
        if held and self._runtime.remote:  # Here a version changes only with a restart.
            failures |= {ref: old for ref, old in self._failures.items() if _is_later(ref, held[0])}
            return held
        try:
            present = reversed(self._repository.versions(wanted.name))
        except PermissionError as error:
            failures[wanted] = _Failure(first_line(error))
            return held
        found = [Reference(wanted.name, v) for v in present if wanted.version in (None, v)]
        if not found:
            failures[wanted] = _Failure("it is not in the repository")
        return found

    def _load(self, reference: Reference, failures: dict[Reference, _Failure]) -> Model | None:
        folder = self._repository.version_folder(reference.name, reference.version or 0)
        files = None
        try:
            stats = {path.name: path.stat() for path in folder.iterdir()}
            files = {name: (stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()}
            if (earlier := self._failures.get(reference)) and earlier.holds_for(files):
                failures[reference] = earlier
                return None
            model = load_model(reference, folder, self._settings, self._runtime)
        except Exception as error:  # One broken model must not stop the others.
            cause = str(error) if isinstance(error, BerthError) else first_line(error)
            # Memory may come free, and Triton may come back, with no change to the files.
            retry_at = 0 if self._runtime.remote else time.monotonic() + _RETRY_SECONDS
            failures[reference] = _Failure(cause, files, retry_at)
            return None
        logger.info("Loaded %s (%s)", reference, model.manifest.task)
        return model


def _is_later(reference: Reference, than: Reference) -> bool:
    return reference.name == than.name and (reference.version or 0) > (than.version or 0)
