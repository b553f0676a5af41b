"""Chooses for each version: Berth's own kernels where they are known to win, or ONNX Runtime."""

import logging
from functools import cache
from pkgutil import resolve_name

from berth.backends import BACKENDS, native
from berth.backends.base import Backend, Session, Version
from berth.backends.probes import replay_probes
from berth.backends.settings import BackendSettings
from berth.errors import BerthError
from berth.repository.description import LaterDescriptionError
from berth.repository.layout import DESCRIPTION_FILE

logger = logging.getLogger(__name__)


class AutoBackend(Backend):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._started: dict[str, Backend] = {}

    def open(self, version: Version) -> Session:
        # fp16 is for GPUs, so its graph is what export must judge.
        is_described = DESCRIPTION_FILE in version.contents and version.manifest.precision != "fp16"
        if is_described and _native_wins() and (session := self._open_natively(version)):
            return session
        return self._open_on("onnxruntime", version)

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
        if name not in self._started:  # A runtime that no model needs takes no memory.
            self._started[name] = resolve_name(BACKENDS[name].cpu)(self.settings)
        session = self._started[name].open(version)
        session.backend = name
        return session

    def close(self) -> None:
        for backend in self._started.values():
            backend.close()


@cache
def _native_wins() -> bool:
    if reason := native.why_unavailable():
        logger.warning("Using ONNX Runtime in place of Berth's own kernels, since %s.", reason)
        return False
    from berth.backends.native import _core

    if _core.has_amx():
        logger.info("Using ONNX Runtime, since this CPU has AMX and Berth's kernels do not use it.")
    return not _core.has_amx()
