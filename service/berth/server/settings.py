"""The server's settings: its ports, keys, limits and TLS."""

import re
import ssl
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

from berth.errors import BerthError, clip
from berth.options import setting
from berth.protocols.tei.options import RouterOptions

_MEBIBYTE = 1024 * 1024
_DAY = 24 * 60 * 60
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/,*\s]+")

_network, _security = partial(setting, "Network"), partial(setting, "Security")
_limit = partial(setting, "Limits", min=1)


@dataclass(frozen=True)
class Tls:
    """The certificate that every listener uses."""

    cert_file: Path
    key_file: Path
    client_ca_file: Path | None

    def http_context(self) -> ssl.SSLContext:
        for path in filter(None, vars(self).values()):
            path.open().close()  # ssl's own error does not say which file is missing.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        except ssl.SSLError as error:
            raise BerthError(
                f"{self.cert_file} and {self.key_file} must be a PEM certificate and its own "
                "unencrypted key."
            ) from error
        if self.client_ca_file:
            try:
                context.load_verify_locations(self.client_ca_file)
            except ssl.SSLError as error:
                raise BerthError(f"{self.client_ca_file} holds no PEM certificate.") from error
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def grpc_credentials(self) -> Any:
        import grpc  # Every command reads the settings, and only a server needs this.

        authorities = self.client_ca_file.read_bytes() if self.client_ca_file else None
        pair = (self.key_file.read_bytes(), self.cert_file.read_bytes())
        return grpc.ssl_server_credentials([pair], authorities, bool(authorities))


@dataclass(frozen=True)
class GatewaySettings:
    """The flags of `berth serve` that concern its listeners, and not its engine."""

    has_grpc: ClassVar[bool] = True

    host: Annotated[str, _network("The address to listen on.")] = "127.0.0.1"
    http_port: Annotated[int, _network("The HTTP port. 0 takes a free port.", min=0, max=65535)] = (
        8000
    )
    grpc_port: Annotated[int, _network("The gRPC port. 0 takes a free port.", min=0, max=65535)] = (
        8001
    )
    metrics_port: Annotated[
        int | None, _network("Also serve /metrics on this port, with no API key.", min=0, max=65535)
    ] = None
    workers: Annotated[
        int,
        _network(
            (
                "The number of server processes. They share the ports, and divide --threads "
                "between them."
            ),
            min=1,
            max=256,
        ),
    ] = 1
    max_connection_age: Annotated[
        int,
        _network(
            (
                "Ask clients to reconnect after this many seconds, so that new replicas get "
                "traffic. 0 is never."
            ),
            min=0,
            max=_DAY,
        ),
    ] = 0
    drain_delay: Annotated[
        float, _network("Seconds to keep accepting requests after SIGTERM.", min=0)
    ] = 0.0
    api_key: Annotated[
        str | None,
        _security(
            "Require this API key as a bearer token, except for health checks and web pages."
        ),
    ] = None
    api_key_file: Annotated[
        Path | None,
        _security(
            "A file of API keys, with NAME KEY [PATTERN ...] on each line. The server "
            "reads it again when it changes."
        ),
    ] = None
    cors_allow_origin: Annotated[
        list[str] | None,
        _security(
            "Allow CORS requests from this origin, or * for any. Repeatable.", metavar="ORIGIN"
        ),
    ] = None
    tls_cert_file: Annotated[
        Path | None, _security("Use TLS on every port, with this PEM certificate chain.")
    ] = None
    tls_key_file: Annotated[Path | None, _security("The private key of --tls-cert-file.")] = None
    tls_client_ca_file: Annotated[
        Path | None,
        _security("Require client certificates signed by the authorities in this PEM file."),
    ] = None
    max_body_bytes: Annotated[int, _limit("The most bytes in a request's body.")] = 4 * _MEBIBYTE
    max_pending_bytes: Annotated[
        int, _limit("The most bytes in the bodies of all requests in progress.")
    ] = 64 * _MEBIBYTE
    max_json_depth: Annotated[
        int, _limit("The most levels of nesting in a JSON body.", min=8, max=500)
    ] = 32
    max_connections: Annotated[
        int, _limit("The most open connections on each port.", max=2**31 - 1)
    ] = 10_000
    read_timeout: Annotated[
        float,
        _limit(
            "Seconds that a client has to send its request, or to read its reply.",
            min=0.1,
            max=_DAY,
        ),
    ] = 60.0

    def __post_init__(self) -> None:
        if self.metrics_port and self.metrics_port in (self.http_port, self.grpc_port):
            raise BerthError("--metrics-port must differ from --http-port and --grpc-port.")
        for origin in self.cors_allow_origin or ():
            if not _ORIGIN.fullmatch(origin):
                raise BerthError(
                    "--cors-allow-origin takes * or an origin such as https://app.example.com, "
                    f"with no path, and not {clip(origin)!r}. Repeat the flag for each origin."
                )
        if self.tls:
            self.tls.http_context()  # A wrong file is an error before any model loads.

    @cached_property
    def tls(self) -> Tls | None:
        cert, key, client_ca = self.tls_cert_file, self.tls_key_file, self.tls_client_ca_file
        if not (cert or key or client_ca):
            return None
        if not (cert and key):
            raise BerthError("TLS needs both --tls-cert-file and --tls-key-file.")
        return Tls(cert, key, client_ca)

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


@dataclass(frozen=True, kw_only=True)
class TeiGatewaySettings(GatewaySettings):
    """The listener settings of `berth tei`. Like TEI, it opens no second port for gRPC."""

    has_grpc: ClassVar[bool] = False

    router: RouterOptions
