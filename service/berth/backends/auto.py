"""Chooses for each version: Berth's own kernels where they are known to win, or ONNX Runtime."""

import logging
from collections.abc import Container
from functools import cache
from pkgutil import resolve_name

from berth.backends import BACKENDS, native
from berth.backends.base import Backend, Session, Version
from berth.backends.settings import BackendSettings
from berth.errors import BerthError
from berth.repository.layout import DESCRIPTION_FILE
from berth.repository.manifest import Manifest

logger = logging.getLogger(__name__)


class AutoBackend(Backend):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._started: dict[str, Backend] = {}

    def open(self, version: Version) -> Session:
        if prefers_native(version.contents, version.manifest):
            try:
                return self._open_on("native", version)
            except BerthError as error:  # A later Berth may describe what this one cannot run.
                logger.warning("Using ONNX Runtime for %s, since %s", version.reference, error)
        return self._open_on("onnxruntime", version)

    def _open_on(self, name: str, version: Version) -> Session:
        if name not in self._started:  # A runtime that no model needs takes no memory.
            self._started[name] = resolve_name(BACKENDS[name].cpu)(self.settings)
        session = self._started[name].open(version)
        session.backend = name
        return session

    def close(self) -> None:
        for backend in self._started.values():
            backend.close()


def prefers_native(files: Container[str], manifest: Manifest) -> bool:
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
