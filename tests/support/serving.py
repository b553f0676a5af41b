"""Ways to run Berth in a test: its engine in this process, or its server in another."""

import asyncio
import os
import re
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path

import httpx

from berth.engine.engine import Engine
from berth.engine.settings import Settings
from berth.engine.trace import Trace
from berth.exporter.export import export
from berth.exporter.options import ExportOptions
from berth.repository.layout import Reference, Repository
from berth.tasks import task_for

BERTH = [sys.executable, "-m", "berth"]


def export_to(root, source, **options):
    return export(Repository(root), ExportOptions(source=str(source), **options))


def open_engine(root, *wanted, **settings):
    references = [Reference.parse(text) for text in wanted]
    return closing(Engine(Repository(root), Settings(**{"threads": 2} | settings), references))


def loaded_models(engine):
    """The versions that serve and are in memory."""
    return list(filter(None, map(engine.router.in_memory, engine.catalog.entries)))


def refresh(engine):
    """Polls the repository now, and returns once every change in it has been applied."""
    controller = engine.reconciler._link.sync.func.__self__
    controller.watcher._has_polled = False
    engine.reconciler.settle()


async def ask(engine, name, inputs, **options):
    with await engine.router.lease(name, Trace()) as model:
        task = task_for(model.manifest, options)
        reply = await engine.predict(task, {"inputs": inputs, **options}, model=model)
        return list(map(model.bind(task).plain, reply["results"]))


def predictor(engine, name):
    return lambda inputs, **options: asyncio.run(ask(engine, name, inputs, **options))


def run_berth(*arguments, command=BERTH, env=None, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=300,
        **options,
    )


def wait_until(condition, seconds=60):
    """The limit only ends a test that would hang. It measures nothing."""
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return outcome


class _PoolForEachThread(httpx.BaseTransport):
    """In a shared pool, one thread can take another's reply for a disconnect, and close it."""

    def __init__(self):
        # The server closes an idle connection after 5 s, which a request must not meet.
        limits, tls = httpx.Limits(keepalive_expiry=2), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._pools = defaultdict(lambda: httpx.HTTPTransport(verify=tls, limits=limits))

    def handle_request(self, request):
        return self._pools[threading.get_ident()].handle_request(request)

    def close(self):
        for pool in self._pools.values():
            pool.close()


class Server(httpx.Client):
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        url = wait_until(self._announced_url, 180)
        super().__init__(base_url=url, timeout=120, trust_env=False, transport=_PoolForEachThread())

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def grpc_address(self):
        return re.search(r"gRPC on ([\d.:]+)", self.log)[1]

    @property
    def http_address(self):
        return self.base_url.netloc.decode()

    @property
    def metrics_url(self):
        return re.search(r"Metrics are on (https?://[\d.:]+)", self.log)[1]

    def metric(self, prefix):
        """The sum of the samples whose lines start with `prefix`."""
        lines = self.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        announcement = re.search(r"Serving on (https?://[\d.:]+)", self.log)
        return announcement and announcement[1]


@contextmanager
def running_server(*arguments, command=BERTH, env=None, **options):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "serve", "--http-port=0", "--grpc-port=0", *map(str, arguments)],
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
            **options,
        )
        try:
            with Server(process, Path(log.name)) as server:
                yield server
        except Exception as error:
            error.add_note(f"The end of the server's log:\n{Path(log.name).read_text()[-3000:]}")
            raise
        finally:
            process.kill()
            process.wait()
