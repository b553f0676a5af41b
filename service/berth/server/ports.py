"""Binds the server's ports, and logs where it listens."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from berth.errors import BerthError
from berth.server.settings import GatewaySettings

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


@dataclass(frozen=True)
class Listeners:
    """The bound sockets that speak HTTP."""

    http: socket.socket
    metrics: socket.socket | None

    @property
    def sockets(self) -> list[socket.socket]:
        return [self.http, self.metrics] if self.metrics else [self.http]

    @property
    def http_port(self) -> int:
        return int(self.http.getsockname()[1])

    @property
    def metrics_port(self) -> int | None:
        return int(self.metrics.getsockname()[1]) if self.metrics else None


@contextmanager
def claim_listeners(settings: GatewaySettings, *, shared: bool = False) -> Iterator[Listeners]:
    with ExitStack() as claimed:

        def claim(port: int, flag: str) -> socket.socket:
            return claimed.enter_context(claim_port(settings.host, port, flag, shared=shared))

        http, port = claim(settings.http_port, "--http-port"), settings.metrics_port
        yield Listeners(http, None if port is None else claim(port, "--metrics-port"))


def announce_start(
    settings: GatewaySettings,
    http_port: int,
    grpc_port: int,
    metrics_port: int | None,
    *,
    is_loading: bool = False,
) -> None:
    scheme = "https" if settings.tls else "http"
    if metrics_port and not is_loading:
        logger.info("Metrics are on %s://%s/metrics", scheme, settings.address(metrics_port))
    if not settings.has_grpc:
        logger.info("Serving on %s://%s (try /docs)", scheme, settings.address(http_port))
        return
    logger.info(
        "Listening on %s://%s and %s, while the models load"
        if is_loading
        else "Serving on %s://%s (try / and /docs), and gRPC on %s",
        scheme,
        settings.address(http_port),
        settings.address(grpc_port),
    )


def announce_stop(settings: GatewaySettings) -> None:
    logger.info("Stopping: not ready, and accepting requests for %g s more", settings.drain_delay)
