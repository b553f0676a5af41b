"""Lets pages from other origins call the server, for `--cors-allow-origin`."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from berth.server.tracing import REQUEST_ID, ROUTING_KEY

_READABLE = [REQUEST_ID, "retry-after", "server-timing", "x-berth-model", "x-berth-truncated"]


def with_cors(app: ASGIApp, origins: Sequence[str] | None) -> ASGIApp:
    """Adds CORS. A preflight needs no API key, since a browser sends none with it."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["authorization", "content-type", REQUEST_ID, ROUTING_KEY],
        expose_headers=_READABLE,
    )
