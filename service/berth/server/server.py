"""Runs all listeners, on one event loop, until it is told to stop."""

import asyncio
import gc
import math
import resource
import signal
import socket
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
import uvloop

from berth.engine.engine import Engine
from berth.server.app import create_app
from berth.server.connections import Connection
from berth.server.gateway import Gateway
from berth.server.grpc_listener import GrpcListener
from berth.server.ports import Listeners, announce_start, announce_stop
from berth.server.settings import GatewaySettings

OnStart = Callable[[Callable[[], None]], None]

# At Python's default of 700, requests in flight alone trigger collections that free nothing.
_GC_ALLOCATIONS = 5000


def serve(
    engine: Engine,
    settings: GatewaySettings,
    listeners: Listeners,
    as_worker: OnStart | None = None,
) -> None:
    """Serve until a signal comes. A worker's `as_worker` gets a function to stop it instead."""
    # The usual soft limit, 1,024 open files, is less than a full queue of waiting clients.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_serve(engine, settings, listeners, as_worker))


async def _serve(
    engine: Engine, settings: GatewaySettings, listeners: Listeners, as_worker: OnStart | None
) -> None:
    gateway = Gateway(engine, settings)
    grpc = GrpcListener(gateway) if settings.has_grpc else None
    server = _Server(gateway, settings, grpc, listeners.metrics_port)
    for stop in () if as_worker else (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    if grpc:
        await grpc.start()
    try:
        for listener in listeners.sockets:
            listener.listen(server.config.backlog)
        if as_worker:
            as_worker(partial(server.handle_exit, signal.SIGTERM, None))
        ports = listeners.http_port, grpc.port if grpc else 0, listeners.metrics_port
        announce = partial(announce_start, settings, *ports)
        starting = asyncio.create_task(_await_models(engine, None if as_worker else announce))
        await server.serve(listeners.sockets)
        starting.cancel()
    finally:
        if grpc:
            await grpc.stop(grace=None)
        gateway.close()


async def _await_models(engine: Engine, announce: Callable[..., None] | None) -> None:
    if announce and not engine.catalog.has_started:
        announce(is_loading=True)
    await engine.router.started(math.inf)
    # Objects from start-up live for good, and scanning them in each GC would add latency.
    gc.freeze()
    gc.set_threshold(_GC_ALLOCATIONS)
    if announce:
        announce()


class _Server(uvicorn.Server):
    """uvicorn's server, with a stop that also fails readiness and drains the gRPC listener."""

    def __init__(
        self,
        gateway: Gateway,
        settings: GatewaySettings,
        grpc: GrpcListener | None,
        metrics_port: int | None,
    ) -> None:
        self._engine, self._grpc, self._settings = gateway.engine, grpc, settings
        # The longest that an accepted request can take to arrive, be answered and be taken.
        self._grace = gateway.engine.settings.request_timeout + 2 * settings.read_timeout
        options: dict[str, Any] = {
            "http": partial(
                Connection, settings, self._engine.metrics, self._engine.peers.connections
            ),
            "timeout_lame_duck": settings.drain_delay,
            "timeout_graceful_shutdown": self._grace,
            "limit_connection_max_age": settings.max_connection_age or None,
        }
        if tls := settings.tls:
            options["ssl_context_factory"] = lambda *_: tls.http_context()
        config = uvicorn.Config(
            create_app(gateway, metrics_port),
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            **options,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Generator[None]:
        """Leave signals alone. uvicorn would raise one again at the end, and change the status."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.draining = True
        if self._settings.workers == 1:
            announce_stop(self._settings)
        stopping_grpc = asyncio.create_task(self._stop_grpc())
        await super().shutdown(sockets)
        while not (stopping_grpc.done() or self.force_exit):  # A second Ctrl-C waits for nothing.
            await asyncio.wait([stopping_grpc], timeout=0.1)
        stopping_grpc.cancel()

    async def _stop_grpc(self) -> None:
        if self._grpc:
            await asyncio.sleep(self._settings.drain_delay)
            await self._grpc.stop(self._grace)
