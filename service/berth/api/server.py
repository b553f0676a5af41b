"""Runs both listeners, on one event loop, until it is told to stop."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
import uvloop

from berth.api.app import create_app
from berth.api.bodies import Bodies
from berth.api.connections import Connection
from berth.api.endpoints import Gateway
from berth.api.oip.grpc_server import GrpcListener
from berth.api.settings import GatewaySettings
from berth.engine.engine import Engine
from berth.errors import BerthError

logger = logging.getLogger(__name__)


def claim_port(host: str, port: int, flag: str) -> socket.socket:
    """Bind without listening, so that a taken port is reported before models load."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise BerthError(
            f"cannot listen on {host}:{port}: {error.strerror}. Change --host or {flag}."
        ) from error
    return listener


def serve(engine: Engine, settings: GatewaySettings, listener: socket.socket) -> None:
    # The usual soft limit, 1,024 open files, is less than a full queue of waiting clients.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_serve(engine, settings, listener))


async def _serve(engine: Engine, settings: GatewaySettings, listener: socket.socket) -> None:
    gateway = Gateway(engine, Bodies(settings, engine.settings.limits.max_inputs))
    grpc = GrpcListener(gateway, settings)
    server = _Server(gateway, settings, grpc)
    # uvicorn raises a signal again once it has stopped, which must not change the exit status.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    await grpc.start()
    try:
        # Objects from start-up live for good, and scanning them in each GC would add latency.
        gc.freeze()
        listener.listen(server.config.backlog)
        logger.info(
            "Serving on %s://%s (try / and /docs), and gRPC on %s",
            "https" if settings.tls else "http",
            settings.address(listener.getsockname()[1]),
            settings.address(grpc.port),
        )
        await server.serve([listener])
    finally:
        await grpc.stop(grace=None)


class _Server(uvicorn.Server):
    """Told to stop, it fails readiness, drains, closes both listeners and finishes its work."""

    def __init__(self, gateway: Gateway, settings: GatewaySettings, grpc: GrpcListener) -> None:
        self._engine, self._grpc, self._drain_delay = gateway.engine, grpc, settings.drain_delay
        # The longest that an accepted request can take to arrive, be answered and be taken.
        self._grace = gateway.engine.settings.request_timeout + 2 * settings.read_timeout
        options: dict[str, Any] = {
            "http": partial(Connection, settings, gateway.engine.metrics),
            "timeout_lame_duck": settings.drain_delay,
            "timeout_graceful_shutdown": self._grace,
            "limit_connection_max_age": settings.max_connection_age or None,
        }
        if tls := settings.tls:
            options["ssl_context_factory"] = lambda *_: tls.http_context()
        config = uvicorn.Config(
            create_app(gateway, settings),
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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.draining = True
        logger.info("Stopping: not ready, and accepting requests for %g s more", self._drain_delay)
        stopping_grpc = asyncio.create_task(self._stop_grpc())
        await super().shutdown(sockets)
        while not (stopping_grpc.done() or self.force_exit):  # A second Ctrl-C waits for nothing.
            await asyncio.wait([stopping_grpc], timeout=0.1)
        stopping_grpc.cancel()

    async def _stop_grpc(self) -> None:
        await asyncio.sleep(self._drain_delay)
        await self._grpc.stop(self._grace)
