"""The optional API key."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from berth.api.errors import error_response
from berth.engine.metrics import Metrics
from berth.engine.trace import Trace
from berth.errors import UnauthorizedError


def check_bearer(authorization: bytes, api_key: str, metrics: Metrics) -> None:
    scheme, _, key = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), api_key.encode()):
        metrics.count(Trace(), UnauthorizedError.code)
        raise UnauthorizedError("the API key is missing or wrong. Send Authorization: Bearer KEY.")


def is_open(path: str) -> bool:
    """Probes and scrapers carry no key."""
    return path == "/metrics" or path.startswith(("/health/", "/v2/health/"))


class RequireKey:
    """Plain ASGI: FastAPI's dependencies and HTTP middleware cost a large share of a request."""

    def __init__(self, app: ASGIApp, api_key: str, metrics: Metrics) -> None:
        self._app, self._api_key, self._metrics = app, api_key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not is_open(scope["path"]):
            try:
                given = dict(scope["headers"]).get(b"authorization", b"")
                check_bearer(given, self._api_key, self._metrics)
            except UnauthorizedError as error:
                await error_response(error, scope["path"])(scope, receive, send)
                return
        await self._app(scope, receive, send)
