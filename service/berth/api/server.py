"""Runs both listeners, on one event loop, until it is told to stop."""

import gc
import logging
import signal
import socket

import uvicorn
import uvloop

from berth.api.app import create_app
from berth.api.oip.grpc_server import grpc_listener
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
    uvloop.run(_serve(engine, settings, listener))


async def _serve(engine: Engine, settings: GatewaySettings, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(engine, settings),
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
    )
    http = uvicorn.Server(config)
    # uvicorn raises a signal again once it has stopped, which must not cut gRPC's calls short.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, http.handle_exit)
    async with grpc_listener(engine, settings) as grpc_port:
        # What start-up made stays for good. Searching it for garbage would stall requests.
        gc.freeze()
        listener.listen(config.backlog)
        logger.info(
            "Serving on http://%s (try /docs), and gRPC on %s",
            settings.address(listener.getsockname()[1]),
            settings.address(grpc_port),
        )
        await http.serve([listener])
