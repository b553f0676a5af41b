"""`--backend auto`: Berth's kernels where they are known to be fastest, or else a timed race."""

import logging
import platform
import threading
from collections.abc import Collection
from dataclasses import replace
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
from berth.tokenization.batch import TokenBatch

logger = logging.getLogger(__name__)

# The lengths differ, as in real batches, since some runtimes also compute on padding.
_RACE_LENGTHS, _RACE_SECONDS = (24, 40, 56, 72), 1.0
# A runtime must take less than this share of the leader's time, so that noise changes no choice.
_CLEAR_WIN = 0.95


class AutoBackend(Backend):
    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._races = settings.may_race and not native.why_unavailable() and not _is_timed()
        self.runs_in_caller = not (self._races and is_installed("openvino"))
        self._started: dict[str, Backend] = {}
        self._starting = threading.Lock()

    def open(self, version: Version) -> Session:
        if not _suits_native(version.manifest, version.contents):
            return self._open_on("onnxruntime", version)
        if not self._races:
            return self._open_natively(version) or self._open_on("onnxruntime", version)
        # The cached winner may have been timed on a similar model, and may fail on this one.
        for name in dict.fromkeys([self._winner(version), "onnxruntime", "native"]):
            if session := self._open_if_right(name, version):
                return session
        return self._open_on("onnxruntime", version)  # So that the load fails with its error.

    def memory_factors(self, manifest: Manifest) -> tuple[float, float]:
        name = "onnxruntime"
        if _suits_native(manifest, manifest.checksums):
            name = _within_budget(self._race_for(manifest)) if self._races else "native"
        return self._start(name).memory_factors(manifest)

    def _race_for(self, manifest: Manifest) -> RememberedRace:
        return RememberedRace(self.settings.cache_dir, manifest, entrants(manifest))

    def _winner(self, version: Version) -> str:
        """The fastest runtime for this kind of model, from the cache or else by a race."""
        race = self._race_for(version.manifest)
        if self.settings.has_many_models:  # A race needs a second copy, beyond the budget.
            if not race.winner:
                logger.info(
                    "Using ONNX Runtime for %s. Run `berth bench` on it to find the fastest "
                    "backend.",
                    version.reference,
                )
            return _within_budget(race)
        if winner := race.winner:
            return winner
        try:
            with race.alone():
                # Shared weights would stay in memory if the kernels lost.
                return race.winner or self._run_race(race, replace(version, open_shared=None))
        # Without a shared record, workers could choose different runtimes.
        except OSError as error:
            logger.warning(
                "Using ONNX Runtime for %s, since no race can be recorded in --cache-dir: %s",
                version.reference,
                error,
            )
            return "onnxruntime"

    def _run_race(self, race: RememberedRace, version: Version) -> str:
        """Times each runtime against the fastest so far, so that only two are in memory."""
        batch, leader, all_ran = sample_batch(version.manifest, _RACE_LENGTHS), None, True
        for name in entrants(version.manifest):
            session = self._open_if_right(name, version)
            all_ran &= session is not None
            leader = _faster(leader, session, batch) if leader and session else leader or session
            del session
        winner = leader.backend if leader else "onnxruntime"
        if all_ran:  # Otherwise one faulty version would choose for every model of its kind.
            race.remember(winner)
            logger.info("%s is the fastest runtime for %s on this CPU.", winner, version.reference)
        return winner

    def _open_if_right(self, name: str, version: Version) -> Session | None:
        """Opens the version on a runtime. None if it fails to load or to match its probes."""
        try:
            session = self._open_on(name, version)
            replay_probes(session, version.manifest)
        except Exception as error:
            logger.warning("%s cannot run %s: %s", name, version.reference, first_line(error))
            return None
        return session

    def _open_natively(self, version: Version) -> Session | None:
        try:
            session = self._open_on("native", version)
        except LaterDescriptionError as error:
            logger.warning("Using ONNX Runtime for %s, since %s", version.reference, error)
            return None
        try:
            # The probes came from the ONNX graph, and the kernels round int8 differently.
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
    # fp16 is meant for GPUs, which run the ONNX graph, so export must validate the graph.
    return DESCRIPTION_FILE in files and manifest.precision != "fp16" and _has_kernels()


def entrants(manifest: Manifest) -> list[str]:
    """The runtimes that may serve a version. Not OpenVINO in int8, which export never checks."""
    has_openvino = manifest.precision != "int8" and is_installed("openvino")
    return ["native", "onnxruntime", *["openvino"] * has_openvino]


def _faster(leader: Session, challenger: Session, batch: TokenBatch) -> Session:
    runs = {each.backend: partial(each.run, batch) for each in (leader, challenger)}
    times = interleaved(runs, _RACE_SECONDS, most_rounds=50)
    wins = min(times[challenger.backend]) <= _CLEAR_WIN * min(times[leader.backend])
    return challenger if wins else leader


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
