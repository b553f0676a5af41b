"""Chooses for each version: Berth's own kernels where they are known to win, or ONNX Runtime."""

import logging
import threading
from collections.abc import Collection
from functools import cache
from pkgutil import resolve_name

from berth.backends import BACKENDS, native
from berth.backends.base import Backend, Session, Version
from berth.backends.probes import replay_probes
from berth.backends.settings import BackendSettings
from berth.errors import BerthError
from berth.repository.description import LaterDescriptionError
from berth.repository.layout import DESCRIPTION_FILE
from berth.repository.manifest import Manifest

logger = logging.getLogger(__name__)


class AutoBackend(Backend):
    runs_in_caller = True

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._started: dict[str, Backend] = {}
        self._starting = threading.Lock()

    def open(self, version: Version) -> Session:
        is_native = _suits_native(version.manifest, version.contents)
        if is_native and (session := self._open_natively(version)):
            return session
        return self._open_on("onnxruntime", version)

    def memory_factors(self, manifest: Manifest) -> tuple[float, float]:
        name = "native" if _suits_native(manifest, manifest.checksums) else "onnxruntime"
        return self._start(name).memory_factors(manifest)

    def _open_natively(self, version: Version) -> Session | None:
        try:
            session = self._open_on("native", version)
        except LaterDescriptionError as error:
            logger.warning("Using ONNX Runtime for %s, since %s", version.reference, error)
            return None
        try:
            # The stored answers are the graph's, and the kernels round int8 otherwise.
            if version.manifest.precision == "int8":
                replay_probes(session, version.manifest)
        except BerthError:
            logger.warning(
                "Using ONNX Runtime for %s, since Berth's own int8 is too far from the graph's.",
                version.reference,
            )
            return None
        return session

    def _open_on(self, name: str, version: Version) -> Session:
        session = self._start(name).open(version)
        session.backend = name
        return session

    def _start(self, name: str) -> Backend:
        with self._starting:
            if name not in self._started:  # A runtime that no model needs takes no memory.
                self._started[name] = resolve_name(BACKENDS[name].cpu)(self.settings)
            return self._started[name]

    def close(self) -> None:
        for backend in self._started.values():
            backend.close()


def _suits_native(manifest: Manifest, files: Collection[str]) -> bool:
    # fp16 is for GPUs, so its graph is what export must judge.
    return DESCRIPTION_FILE in files and manifest.precision != "fp16" and _native_wins()


@cache
def _native_wins() -> bool:
    if reason := native.why_unavailable():
        logger.warning("Using ONNX Runtime in place of Berth's own kernels, since %s.", reason)
        return False
    from berth.backends.native import _core

    if _core.has_amx():
        logger.info("Using ONNX Runtime, since this CPU has AMX and Berth's kernels do not use it.")
    return not _core.has_amx()
