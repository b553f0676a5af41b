"""Starts the workers, replaces one that dies or hangs, and stops them together."""

import logging
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from multiprocessing.connection import wait
from typing import Any

from berth.engine.peers import Peers, SharedCounter
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.registry.controller import Controller, Follower
from berth.registry.routes import Policy
from berth.repository.layout import Reference, Repository
from berth.server.ports import announce_start, announce_stop, claim_listeners, claim_port
from berth.server.settings import GatewaySettings
from berth.server.workers.member import PROCESSES, Member
from berth.server.workers.services import Services
from berth.server.workers.worker import Assignment, OpenEngine

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# So that a worker that cannot start is not started again at full speed.
_RESTART_SECONDS = 1.0
_EXIT_SECONDS = 10.0


def supervise(
    open_engine: OpenEngine,
    repository: Repository,
    wanted: Sequence[Reference],
    settings: Settings,
    gateway: GatewaySettings,
) -> None:
    if sys.platform != "linux":
        raise BerthError("--workers needs Linux, which spreads a port's connections over them.")
    # These sockets never listen. They reserve the ports, including those chosen for a port of 0.
    with (
        claim_listeners(gateway, shared=True) as listeners,
        claim_port(gateway.host, gateway.grpc_port, "--grpc-port", shared=True) as grpc,
        _lock(listeners.http, "--http-port"),
        _lock(grpc, "--grpc-port"),
        _lock(listeners.metrics, "--metrics-port") if listeners.metrics else nullcontext(),
    ):
        gateway = replace(
            gateway,
            http_port=listeners.http_port,
            grpc_port=grpc.getsockname()[1],
            metrics_port=listeners.metrics_port,
        )
        policy = settings.registry_policy(wanted, workers=gateway.workers)
        Supervisor(open_engine, repository, policy, settings, gateway).run()


def _lock(port: socket.socket, flag: str) -> socket.socket:
    """Locks a port with an abstract Unix socket, so that two servers cannot share it.

    Until one of them listens, nothing else would prevent that.
    """
    host, number, *_ = port.getsockname()
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0berth {host} {number}")
    except OSError as error:
        lock.close()
        raise BerthError(
            f"cannot listen on {host}:{number}: {error.strerror}. Change --host or {flag}."
        ) from error
    return lock


class Supervisor:
    """The first process of a server with workers. It holds the controller, and serves nothing."""

    def __init__(
        self,
        open_engine: OpenEngine,
        repository: Repository,
        policy: Policy,
        settings: Settings,
        gateway: GatewaySettings,
    ) -> None:
        self._open_engine, self._settings, self._gateway = open_engine, settings, gateway
        self._generation: Any = PROCESSES.RawArray("q", 1)
        self._counters: list[Any] = [PROCESSES.RawArray("q", gateway.workers) for _ in range(3)]
        self._controller = Controller(repository, policy, self._generation)
        self._members: dict[int, Member] = {}
        self._services = Services(self._members, self._controller)
        self._signals = 0
        self._is_listening = self._has_started = False

    def run(self) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, self._note_signal)
        try:
            # All are registered before any reports, so that the first routes wait for all.
            self._controller.followers += map(Follower, range(self._gateway.workers))
            for follower in self._controller.followers:
                self._start(follower)
            while not self._signals:
                for member in self._reap():
                    self._replace(member)
                self._announce()
            self._drain()
        finally:
            for member in self._members.values():
                member.process.kill()
                member.process.join(_EXIT_SECONDS)

    def _note_signal(self, number: int, _: object) -> None:
        # As with one process, only a second Ctrl-C stops it at once.
        self._signals += not self._signals or number == signal.SIGINT

    def _start(self, follower: Follower) -> None:
        index, count = follower.index, self._gateway.workers
        threads = max(1, len(range(index, self._settings.threads, count)))
        bodies, replies, connections = (SharedCounter(parts, index) for parts in self._counters)
        peers = Peers(count, bodies, replies, connections)
        settings = replace(self._settings, threads=threads)
        job = Assignment(index, self._open_engine, settings, self._gateway, peers, self._generation)
        self._members[index] = Member(job, follower, self._services)

    def _reap(self) -> list[Member]:
        """Waits a tick, kills the workers that have hung, and removes and returns the dead."""
        wait([member.process.sentinel for member in self._members.values()], _TICK_SECONDS)
        for member in self._members.values():
            member.kill_if_silent()
        dead = [member for member in self._members.values() if member.has_ended]
        for member in dead:
            self._controller.followers.remove(member.follower)
            self._services.reap(member, has_died=not self._signals)
            for parts in self._counters:
                parts[member.index] = 0
        return dead

    def _replace(self, member: Member) -> None:
        cause = member.failure or f"its exit status was {member.process.exitcode}"
        if not self._has_started:
            raise BerthError(member.failure or f"a worker could not start: {cause}.")
        logger.error("Worker %d has died, and is started again: %s", member.index, cause)
        time.sleep(0 if member.is_listening else _RESTART_SECONDS)
        self._controller.followers.append(follower := Follower(member.index))
        self._start(follower)

    def _announce(self) -> None:
        if self._has_started or not all(m.is_listening for m in self._members.values()):
            return
        gateway = self._gateway
        ports = gateway.http_port, gateway.grpc_port, gateway.metrics_port
        self._has_started = self._controller.desired.current is not None
        if self._has_started or not self._is_listening:
            announce_start(gateway, *ports, is_loading=not self._has_started)
        self._is_listening = True

    def _drain(self) -> None:
        gateway = self._gateway
        announce_stop(gateway)
        for member in self._members.values():
            member.stop()
        slowest_request = self._settings.request_timeout + 2 * gateway.read_timeout
        deadline = time.monotonic() + gateway.drain_delay + slowest_request + _EXIT_SECONDS
        while self._members and self._signals < 2 and time.monotonic() < deadline:
            for member in self._reap():
                if member.failure:
                    logger.error("Worker %d was killed: %s", member.index, member.failure)
