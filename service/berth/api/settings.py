"""How the gateway listens. Each field is a flag of `berth serve`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GatewaySettings:
    host: str = "127.0.0.1"
    http_port: int = 8000
    grpc_port: int = 8001
    api_key: str | None = None
    max_body_bytes: int = 4 * 1024 * 1024

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
