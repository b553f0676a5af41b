"""Takes the server's ports, and says where it listens."""

import logging
import socket

from berth.api.settings import GatewaySettings
from berth.errors import BerthError

logger = logging.getLogger(__name__)


def claim_port(host: str, port: int, flag: str, *, shared: bool = False) -> socket.socket:
    """Bind without listening, so that a taken port is reported before models load.

    The kernel spreads connections over the listeners of a `shared` port.
    """
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        listener.bind(address)
    except OSError as error:
        raise BerthError(
            f"cannot listen on {host}:{port}: {error.strerror}. Change --host or {flag}."
        ) from error
    return listener


def announce_start(
    settings: GatewaySettings, http_port: int, grpc_port: int, *, is_loading: bool = False
) -> None:
    logger.info(
        "Listening on %s://%s and %s, while the models load"
        if is_loading
        else "Serving on %s://%s (try / and /docs), and gRPC on %s",
        "https" if settings.tls else "http",
        settings.address(http_port),
        settings.address(grpc_port),
    )


def announce_stop(settings: GatewaySettings) -> None:
    logger.info("Stopping: not ready, and accepting requests for %g s more", settings.drain_delay)
