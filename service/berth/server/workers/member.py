"""A worker process, as its supervisor sees it: its heartbeat, its reports and its metrics."""

import multiprocessing
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prometheus_client import Metric

from berth.registry.controller import DesiredState, Follower, StoreReport
from berth.registry.store import LOAD_SECONDS
from berth.server.workers.channel import Channel, answer
from berth.server.workers.worker import Assignment, run_worker

if TYPE_CHECKING:
    from berth.server.workers.services import Services

# Spawn, because neither threads nor a CUDA context survive a fork.
PROCESSES = multiprocessing.get_context("spawn")

SILENCE_SECONDS = 15.0
"""A worker that is silent for this long is killed, unless it is using the CPU for a load."""
# A worker that takes no requests yet holds up no other, and may be importing from a slow disk.
_STARTING_SILENCE_SECONDS = 120.0
# A longer gap between two checks means that the supervisor itself was paused.
_LONGEST_CHECK_SECONDS = 1.0
_KILL_SECONDS = 1.0


class Member:
    """Starts one worker process, answers its calls, and watches its heartbeat."""

    def __init__(self, job: Assignment, follower: Follower, services: "Services") -> None:
        self.index, self.follower, self._services = job.index, follower, services
        self.is_listening = self._is_killed = False
        self.failure = ""
        """Why the worker could not start, or was killed."""
        self.metrics: list[Metric] = []
        """The worker's metrics at the last scrape."""
        self._heartbeats: Any = PROCESSES.RawArray("q", 1)
        self._checked_at, self._last_heartbeat, self._last_cpu = time.monotonic(), 0, ""
        self._silent_for = self._idle_for = 0.0

        ours, theirs = zip(*(PROCESSES.Pipe() for _ in range(3)), strict=True)
        self.process = PROCESSES.Process(target=run_worker, args=(job, self._heartbeats, *theirs))
        self.process.start()
        for pipe in theirs:
            pipe.close()
        self._control = Channel(ours[0])
        answer(ours[1], {"sync": self._sync})
        shared, scrape = services.open_shared, services.scrape
        answer(ours[2], {"open_shared": shared, "scrape": scrape, "fail": self._note_failure})
        self._calls = ThreadPoolExecutor(1)  # So that a silent worker blocks only this thread.
        self._scraping: Future[None] | None = None

    def _sync(self, report: StoreReport, is_listening: bool) -> tuple[DesiredState | None, bool]:
        """Returns the desired state if it is new, and whether the worker may listen."""
        self.is_listening = is_listening
        return self._services.sync(self.follower, report), self.follower.is_admitted

    def _note_failure(self, cause: str) -> None:
        self.failure = cause

    @property
    def has_ended(self) -> bool:
        """Whether it has exited or been killed. On a hung disk, a killed process may linger."""
        return self._is_killed or not self.process.is_alive()

    def kill_if_silent(self) -> None:
        """Kills a worker that has no heartbeat, or does not fetch a new desired state.

        A runtime may hold the GIL all through a load, so using the CPU then counts as a heartbeat.
        """
        now, heartbeat = time.monotonic(), self._heartbeats[0]
        elapsed, self._checked_at = min(now - self._checked_at, _LONGEST_CHECK_SECONDS), now
        is_behind = self.follower.report.revision < self._services.revision
        if heartbeat != self._last_heartbeat and not is_behind:
            self._last_heartbeat, self._silent_for, self._idle_for = heartbeat, 0, 0
            return
        self._silent_for += elapsed
        self._idle_for += elapsed
        is_busy = not self.is_listening or self.follower.report.loading
        if is_busy and (cpu := _cpu_time(self.process.pid)) != self._last_cpu:
            self._last_cpu, self._idle_for = cpu, 0
        limit = SILENCE_SECONDS if self.follower.is_admitted else _STARTING_SILENCE_SECONDS
        if self._idle_for > limit or self._silent_for > LOAD_SECONDS:
            self.failure = f"it was silent for {self._silent_for:.0f} s"
            self._is_killed = True
            self.process.kill()
            self.process.join(_KILL_SECONDS)

    def stop(self) -> None:
        if self.follower.is_admitted:
            self._calls.submit(self._call, "stop")
        else:
            self.process.kill()

    def scrape(self) -> Future[None]:
        """Starts to refresh `metrics`, unless that is in progress."""
        if not self._scraping or self._scraping.done():
            self._scraping = self._calls.submit(self._refresh_metrics)
        return self._scraping

    def _refresh_metrics(self) -> None:
        self.metrics = self._call("metrics") or self.metrics

    def _call(self, function: str) -> Any:
        """Calls the worker. Returns None if it has died or does not answer in time."""
        with suppress(TimeoutError, ConnectionError):
            return self._control.call(function, timeout=LOAD_SECONDS)
        return None


def _cpu_time(pid: int | None) -> str:
    """A value that changes whenever the process has used the CPU."""
    with suppress(OSError):
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return f"{user} {system}"
    return ""
