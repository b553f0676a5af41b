"""How the gateway listens. Each field is a flag of `berth serve`."""

from dataclasses import dataclass

from berth.api.tls import Tls

_MEBIBYTE = 1024 * 1024


@dataclass(frozen=True)
class GatewaySettings:
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    api_key: str | None = None
    tls: Tls | None = None
    max_body_bytes: int = 4 * _MEBIBYTE
    max_pending_bytes: int = 64 * _MEBIBYTE
    max_json_depth: int = 32
    max_connections: int = 10_000
    max_connection_age: int = 0
    read_timeout: float = 60.0
    drain_delay: float = 0.0

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
