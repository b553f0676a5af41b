"""Which requests need an API key, and the check of it."""

from starlette.types import ASGIApp, Receive, Scope, Send

from berth.api.errors import error_response
from berth.api.keys import Keys
from berth.api.tracing import trace_of
from berth.engine.metrics import Metrics
from berth.engine.trace import Trace
from berth.errors import UnauthorizedError


def check_bearer(authorization: bytes, keys: Keys, trace: Trace, metrics: Metrics) -> None:
    scheme, _, key = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or (name := keys.name_of(key.strip())) is None:
        metrics.count(trace, UnauthorizedError.code)
        raise UnauthorizedError("the API key is missing or wrong. Send Authorization: Bearer KEY.")
    trace.key_name = name


def is_open(path: str) -> bool:
    """Probes and scrapers carry no key."""
    return path in ("/metrics", "/health") or path.startswith(("/health/", "/v2/health/"))


def _is_page(method: str, path: str) -> bool:
    """The playground and /docs are the same on every server, and ask for the key themselves."""
    return method in ("GET", "HEAD") and (
        path in ("/", "/docs", "/openapi.json")
        or path.startswith(("/playground/", "/static-offline-docs/"))
    )


class RequireKey:
    """Plain ASGI: FastAPI's dependencies and HTTP middleware cost a large share of a request."""

    def __init__(self, app: ASGIApp, keys: Keys, metrics: Metrics) -> None:
        self._app, self._keys, self._metrics = app, keys, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not (
            is_open(scope["path"]) or _is_page(scope["method"], scope["path"])
        ):
            try:
                given = dict(scope["headers"]).get(b"authorization", b"")
                check_bearer(given, self._keys, trace_of(scope), self._metrics)
            except UnauthorizedError as error:
                await error_response(error, scope["path"])(scope, receive, send)
                return
        await self._app(scope, receive, send)
