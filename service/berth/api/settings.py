"""How the gateway listens. Each field is a flag of `berth serve`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GatewaySettings:
    host: str = "127.0.0.1"
    http_port: int = 8000
    api_key: str | None = None
    max_body_bytes: int = 4 * 1024 * 1024
