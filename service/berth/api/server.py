"""Runs the gateway until it is told to stop."""

import gc
import logging
import socket

import uvicorn

from berth.api.app import create_app
from berth.api.settings import GatewaySettings
from berth.engine.engine import Engine
from berth.errors import BerthError

logger = logging.getLogger(__name__)


def claim_port(host: str, port: int) -> socket.socket:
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
            f"cannot listen on {host}:{port}: {error.strerror}. Change --host or --http-port."
        ) from error
    return listener


def serve(engine: Engine, settings: GatewaySettings, listener: socket.socket) -> None:
    config = uvicorn.Config(
        create_app(engine, settings),
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
    )
    # What start-up made stays for good. Searching it for garbage would stall requests.
    gc.freeze()
    listener.listen(config.backlog)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    logger.info("Serving on http://%s:%d (try /docs)", host, listener.getsockname()[1])
    uvicorn.Server(config).run([listener])
