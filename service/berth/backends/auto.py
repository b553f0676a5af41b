"""Chooses for each version: Berth's own kernels where they are known to win, or else by a race."""

import logging
import platform
import threading
from collections.abc import Collection
from functools import cache, partial
from pkgutil import resolve_name

from berth.backends import BACKENDS, native
from berth.backends.base import Backend, Session, Version
from berth.backends.probes import replay_probes
from berth.backends.race import RememberedRace, interleaved, sample_batch
from berth.backends.settings import BackendSettings
from berth.errors import BerthError, first_line
from berth.extras import is_installed
from berth.repository.description import LaterDescriptionError
from berth.repository.layout import DESCRIPTION_FILE
from berth.repository.manifest import Manifest

logger = logging.getLogger(__name__)

_RACE_ROWS, _RACE_LENGTH, _RACE_SECONDS = 4, 48, 1.0
# A runtime must take less than this share of the leader's time, so that noise changes no choice.
_CLEAR_WIN = 0.95


class AutoBackend(Backend):
    runs_in_caller = True

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._started: dict[str, Backend] = {}
        self._starting = threading.Lock()

    def open(self, version: Version) -> Session:
        if not _suits_native(version.manifest, version.contents):
            return self._open_on("onnxruntime", version)
        if _is_timed() or not self.settings.may_race:
            return self._open_on_or_graph("native", version)
        race = self._race_for(version.manifest)
        if self.settings.has_many_models:  # The budget has no room for a second copy.
            return self._open_on_or_graph(_within_budget(race), version)
        with race.alone():
            if not (winner := race.winner):
                race.remember((session := self._fastest(version)).backend)
                return session
        return self._open_on_or_graph(winner, version)

    def memory_factors(self, manifest: Manifest) -> tuple[float, float]:
        name = "onnxruntime"
        if _suits_native(manifest, manifest.checksums):
            name = "native" if _is_timed() else _within_budget(self._race_for(manifest))
        return self._start(name).memory_factors(manifest)

    def _race_for(self, manifest: Manifest) -> RememberedRace:
        return RememberedRace(self.settings.cache_dir, manifest, _entrants(manifest))

    def _fastest(self, version: Version) -> Session:
        """Each runtime meets the leader so far, so that only two are in memory at once."""
        batch, leader = sample_batch(version.manifest, _RACE_ROWS, _RACE_LENGTH), None
        for name in _entrants(version.manifest):
            try:
                session = self._open_on(name, version)
                replay_probes(session, version.manifest)
            except Exception as error:
                logger.warning("%s cannot run %s: %s", name, version.reference, first_line(error))
                continue
            if leader:
                runs = {each.backend: partial(each.run, batch) for each in (leader, session)}
                times = interleaved(runs, _RACE_SECONDS)
                if min(times[name]) > _CLEAR_WIN * min(times[leader.backend]):
                    session = leader
                del runs
            leader = session
        leader = leader or self._open_on("onnxruntime", version)
        logger.info(
            "%s is the fastest runtime for %s on this CPU.", leader.backend, version.reference
        )
        return leader

    def _open_on_or_graph(self, name: str, version: Version) -> Session:
        if name != "native":
            return self._open_on(name, version)
        return self._open_natively(version) or self._open_on("onnxruntime", version)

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
    return DESCRIPTION_FILE in files and manifest.precision != "fp16" and _has_kernels()


def _entrants(manifest: Manifest) -> list[str]:
    # The gate has not judged OpenVINO's int8.
    has_openvino = manifest.precision != "int8" and is_installed("openvino")
    return ["native", "onnxruntime", *["openvino"] * has_openvino]


def _within_budget(race: RememberedRace) -> str:
    winner = race.winner
    return winner if winner and BACKENDS[winner].takes_budget else "onnxruntime"


@cache
def _has_kernels() -> bool:
    if reason := native.why_unavailable():
        logger.warning("Using ONNX Runtime in place of Berth's own kernels, since %s.", reason)
    return not reason


def _is_timed() -> bool:
    """Whether the kernels have been measured to win on CPUs like this one."""
    from berth.backends.native import _core

    return platform.machine() == "x86_64" and not _core.has_amx()
