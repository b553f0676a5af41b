"""Starts a contender on loopback, and keeps it off the CPU while another is measured."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
import psutil

from load_tests.contenders import Contender
from load_tests.models import WORKSPACE
from load_tests.peers import QUIET

_START_LIMIT_SECONDS = 180
# Idle threads of numpy's BLAS spin, and would take the cores from a peer's engine.
_ENVIRONMENT = QUIET | {"HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"}


class Server:
    def __init__(self, contender: Contender, process: subprocess.Popen, port: int) -> None:
        self.contender, self.process, self.pid = contender, process, process.pid
        self.url = f"http://127.0.0.1:{port}{contender.route}"
        self.start_seconds = 0.0

    @contextmanager
    def awake(self) -> Iterator[None]:
        os.killpg(self.pid, signal.SIGCONT)
        try:
            yield
        finally:
            if self.process.poll() is None:
                os.killpg(self.pid, signal.SIGSTOP)

    def cpu_seconds(self) -> float:
        """The user and system time of all its processes so far."""
        root = psutil.Process(self.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (root, *root.children()))

    def megabytes(self) -> float:
        """PSS, over all its processes."""
        root = psutil.Process(self.pid)
        return sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)]) / 1e6


@contextmanager
def started(
    contender: Contender,
    first_item: Any,
    cores: set[int] | None = None,
    headers: dict[str, str] | None = None,
) -> Iterator[Server]:
    """Yields the server asleep, once it has answered `first_item`."""
    port = free_port()
    log_path = WORKSPACE / f"{contender.name}.log"
    with (
        log_path.open("w") as log,
        httpx.Client(headers=headers, trust_env=False, timeout=60) as client,
    ):
        begun = time.perf_counter()
        process = subprocess.Popen(
            [*contender.command, str(port)],
            stdout=log,
            stderr=log,
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,
            preexec_fn=(lambda: os.sched_setaffinity(0, cores)) if cores else None,
        )
        try:
            server = Server(contender, process, port)
            while not _answers(client, server, first_item):
                if process.poll() is not None or time.perf_counter() - begun > _START_LIMIT_SECONDS:
                    raise SystemExit(f"{contender.name} did not start. See {log_path}.")
                time.sleep(0.05)
            server.start_seconds = time.perf_counter() - begun
            os.killpg(process.pid, signal.SIGSTOP)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def one_core_apart() -> Iterator[set[int]]:
    """Yields a core for a server, and keeps this process off it."""
    allowed = os.sched_getaffinity(0)
    core = {min(allowed)}
    os.sched_setaffinity(0, allowed - core or allowed)
    try:
        yield core
    finally:
        os.sched_setaffinity(0, allowed)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _answers(client: httpx.Client, server: Server, item: Any) -> bool:
    with suppress(httpx.TransportError):
        return client.post(server.url, json=server.contender.body(item)).is_success
    return False
