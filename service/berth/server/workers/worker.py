"""A worker: a whole server, whose versions, start and stop the supervisor decides."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, cast

from prometheus_client import Metric

from berth.engine.peers import Peers
from berth.engine.settings import Settings
from berth.errors import BerthError, NotReadyError
from berth.registry.controller import DesiredState, StoreReport
from berth.registry.reconciler import Link
from berth.server.ports import claim_listeners
from berth.server.settings import GatewaySettings
from berth.server.workers.channel import Channel, answer

if TYPE_CHECKING:  # The supervisor imports this module, and needs no engine.
    from berth.engine.engine import Engine

OpenEngine = Callable[[Settings, Peers], "Engine"]

_HEARTBEAT_SECONDS = 0.5
_CRASH_SECONDS = 0.5
# Long, since a load that fails for want of its shared file is not retried for minutes.
_OPEN_SHARED_SECONDS = 60.0


@dataclass(frozen=True)
class Assignment:
    """What a worker is started with."""

    index: int
    open_engine: OpenEngine
    settings: Settings
    gateway: GatewaySettings
    peers: Peers
    generation: Sequence[int]
    """The controller's generation number, in shared memory."""


def run_worker(
    job: Assignment,
    heartbeats: MutableSequence[int],
    control: Connection,
    syncs: Connection,
    services: Connection,
) -> None:
    """A worker's main function. It answers calls on `control`, and makes them on the others."""
    # Ctrl-C reaches every process, so the supervisor's stop would count as a second Ctrl-C.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    if job.index:  # Only one worker logs each load and unload.
        for package in ("berth.engine", "berth.registry"):
            logging.getLogger(package).setLevel(logging.ERROR)
    worker, supervisor = Worker(job, heartbeats, Channel(syncs)), Channel(services)
    answer(control, {"stop": worker.stop, "metrics": worker.metrics}, at_end=worker.stop)
    open_shared = partial(supervisor.call, "open_shared", timeout=_OPEN_SHARED_SECONDS)
    peers = replace(
        job.peers,
        link=Link(worker.sync, job.generation),
        # Under a budget each worker evicts by itself, which could not free shared weights.
        open_shared=None if job.settings.max_memory else open_shared,
        scrape=partial(_scrape, supervisor),
    )
    try:
        engine = job.open_engine(job.settings, peers)
    except BerthError as error:
        supervisor.call("fail", str(error))
        return
    with closing(engine):
        worker.serve(engine)


class Worker:
    """The worker's side of its link to the supervisor."""

    def __init__(self, job: Assignment, heartbeats: MutableSequence[int], syncs: Channel) -> None:
        self._job, self._heartbeats, self._syncs = job, heartbeats, syncs
        self._engine: Engine | None = None
        self._is_listening = False
        self._may_listen = threading.Event()
        self._stop: Callable[[], None] = partial(os._exit, 0)  # It has no request to finish yet.

    def serve(self, engine: "Engine") -> None:
        from berth.server import server

        self._engine = engine
        threading.Thread(target=_exit_on_crash, args=(engine,), daemon=True).start()
        self._may_listen.wait()  # If the supervisor dies meanwhile, `stop` ends the process.
        gateway = self._job.gateway
        with claim_listeners(gateway, shared=True) as listeners:
            server.serve(engine, gateway, listeners, self._note_start)

    def _note_start(self, stop: Callable[[], None]) -> None:
        self._stop, self._is_listening = stop, True
        self._beat_on(asyncio.get_running_loop())

    def _beat_on(self, loop: asyncio.AbstractEventLoop) -> None:
        """Beats from the event loop, so that a heartbeat means that requests are answered."""
        self._heartbeats[0] += 1
        loop.call_later(_HEARTBEAT_SECONDS, self._beat_on, loop)

    def sync(self, report: StoreReport) -> DesiredState | None:
        """Sends the store's report to the supervisor, and returns any newer desired state."""
        if not self._is_listening:  # There is no event loop to beat yet.
            self._heartbeats[0] += 1
        desired, may_listen = self._syncs.call("sync", report, self._is_listening)
        if may_listen:
            self._may_listen.set()
        return cast(DesiredState | None, desired)

    def stop(self) -> None:
        self._stop()

    def metrics(self) -> list[Metric]:
        return list(self._engine.metrics.registry.collect()) if self._engine else []


def _scrape(supervisor: Channel) -> bytes:
    try:
        text: bytes = supervisor.call("scrape")
    except (TimeoutError, ConnectionError) as error:
        raise NotReadyError("the supervisor, which merges the metrics, does not answer") from error
    return text


def _exit_on_crash(engine: "Engine") -> None:
    """Exits when a thread of the engine dies, once the waiting requests have had their 503."""
    while not engine.has_crashed:
        time.sleep(_CRASH_SECONDS)
    time.sleep(_CRASH_SECONDS)
    os._exit(1)
