"""The FastAPI application, which routes each HTTP request to its endpoint."""

from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI
from starlette.routing import Route, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from berth.errors import BerthError, clip
from berth.protocols import cohere, hugging_face, native, openai
from berth.protocols.http import BERTH_ERRORS, Endpoint, HttpRequest, HttpResponse, Purpose
from berth.protocols.oip import rest as oip
from berth.protocols.tei import endpoints as tei
from berth.protocols.tei.standalone import Standalone
from berth.server.cors import with_cors
from berth.server.gateway import Gateway
from berth.server.pages import page_endpoints
from berth.server.responder import Responder
from berth.server.settings import GatewaySettings, TeiGatewaySettings

_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def api_endpoints(settings: GatewaySettings) -> list[Endpoint]:
    """Every adapter's endpoints. Of two templates that fit a path, the earlier one answers."""
    return [
        *native.endpoints(),
        *oip.endpoints(),
        openai.ENDPOINT,
        *cohere.ENDPOINTS,
        *tei.endpoints(settings.max_connections),
        hugging_face.ENDPOINT,
    ]


def create_app(gateway: Gateway, metrics_port: int | None = None) -> ASGIApp:
    """The application for every HTTP port. `metrics_port` serves only `/metrics`, with no key."""
    settings, needs_key = gateway.settings, gateway.keys.are_required
    api = api_endpoints(settings)
    if isinstance(settings, TeiGatewaySettings):
        api = Standalone(settings.router, gateway.engine.metrics.registry).in_place_of_teis(api)
    app = _app_of(gateway, [*api, *page_endpoints(api, needs_key=needs_key)], needs_key=needs_key)
    app = with_cors(app, settings.cors_allow_origin)
    if not metrics_port:
        return app
    metrics = _app_of(gateway, [e for e in api if e.path == "/metrics"], needs_key=False)

    async def by_port(scope: Scope, receive: Receive, send: Send) -> None:
        # This is the socket's own address, which no header can change.
        _, local_port = scope.get("server") or (None, None)
        await (metrics if local_port == metrics_port else app)(scope, receive, send)

    return by_port


def _app_of(gateway: Gateway, endpoints: Sequence[Endpoint], *, needs_key: bool) -> ASGIApp:
    api, shortcuts = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY), {}
    for endpoint in sorted(endpoints, key=lambda endpoint: "{" in endpoint.path):
        responder = Responder(gateway, endpoint, needs_key=needs_key)
        api.routes.append(Route(endpoint.path, responder, methods=[endpoint.method]))
        if endpoint.purpose is Purpose.INFERENCE and "{" not in endpoint.path:
            shortcuts[endpoint.method, endpoint.path] = responder
    api.routes.append(Route("/{path:path}", _Unmatched(gateway, endpoints, needs_key=needs_key)))
    api.router.default = api.routes[-1].handle  # For a target that is no path, as in `OPTIONS *`.

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # A prediction skips FastAPI's middleware and its search of the routes, to save their time.
        await shortcuts.get((scope["method"], scope["path"]), api)(scope, receive, send)

    return app


class _Unmatched:
    """Answers 405 or 404, or redirects a trailing slash. The API key is checked first."""

    def __init__(self, gateway: Gateway, endpoints: Sequence[Endpoint], *, needs_key: bool) -> None:
        self._gateway, self._needs_key = gateway, needs_key
        self._patterns = [(compile_path(endpoint.path)[0], endpoint) for endpoint in endpoints]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, purpose = scope["path"], Purpose.METADATA
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        if allowed := self._by_method(path):
            refusal = _refusal(HTTPStatus.METHOD_NOT_ALLOWED, scope)
            response = replace(refusal, headers={"allow": ", ".join(sorted(allowed))})
        elif found := self._by_method(path.removesuffix("/")).get(method):
            # The location is relative, so that it holds behind a proxy's path prefix.
            location = "../" + quote(path.split("/")[-2])
            if query := scope["query_string"]:
                location += "?" + quote(query, safe="=&%+")
            response = HttpResponse(status=307, headers={"location": location})
            purpose = found.purpose if found.purpose.is_public else purpose
        else:
            response = _refusal(HTTPStatus.NOT_FOUND, scope)

        async def respond(_: HttpRequest) -> HttpResponse:
            return response

        endpoint = Endpoint("", "/", respond, purpose=purpose)
        await Responder(self._gateway, endpoint, needs_key=self._needs_key)(scope, receive, send)

    def _by_method(self, path: str) -> dict[str, Endpoint]:
        return {e.method: e for pattern, e in reversed(self._patterns) if pattern.match(path)}


def _refusal(status: HTTPStatus, scope: Scope) -> HttpResponse:
    error = BerthError(f"{scope['method']} {clip(scope['path'])}: {status.phrase}. See /docs.")
    error.status, error.code = status.value, status.name.lower()
    return BERTH_ERRORS.response(error)
