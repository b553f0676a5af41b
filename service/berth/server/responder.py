"""Answers an HTTP request: admits it, reads it, calls its endpoint, and sends the reply."""

import asyncio
from contextlib import AbstractContextManager, closing, nullcontext

from starlette.routing import compile_path
from starlette.types import Message, Receive, Scope, Send

from berth.engine.admission import SMALL_BYTES, Share
from berth.engine.trace import Trace
from berth.errors import (
    BerthError,
    ClientLeftError,
    InvalidJsonError,
    OverloadedError,
    unexpected,
)
from berth.protocols.http import Endpoint, HttpRequest, HttpResponse, Purpose
from berth.server.connections import CANCEL_ON_DISCONNECT, CUT_OFF, IS_SURPLUS, START_DEADLINE
from berth.server.gateway import Gateway
from berth.server.tracing import REQUEST_ID, ROUTING_KEY, log_fault, start_trace, trace_headers

_CHUNK_BYTES = 64 * 1024
_REQUEST_ID, _ROUTING_KEY = REQUEST_ID.encode(), ROUTING_KEY.encode()
_NO_SPAN = nullcontext()


class Responder:
    """One endpoint as an ASGI application. It makes none of FastAPI's request objects."""

    def __init__(self, gateway: Gateway, endpoint: Endpoint, *, needs_key: bool) -> None:
        self._gateway, self._engine, self._needs_key = gateway, gateway.engine, needs_key
        self._endpoint = endpoint
        self._first_engine = gateway.keyless_engine if needs_key else gateway.engine
        self._template = compile_path(endpoint.path)[1]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, path_params = self._endpoint, scope.get("path_params", {})
        headers: dict[bytes, bytes] = dict(scope["headers"])
        trace = start_trace(
            headers.get(_REQUEST_ID, b"").decode("latin-1"),
            headers.get(_ROUTING_KEY, b"").decode("latin-1"),
        )
        request = HttpRequest(
            self._first_engine, self._gateway.parser, trace, headers, path_params, endpoint.errors
        )
        is_counted = False
        try:
            is_counted = self._admit(request, scope)
            if endpoint.purpose is not Purpose.INFERENCE:
                response = await self._answer(request, scope, receive)
            else:
                trace.task = endpoint.task
                with self._span(request, scope), self._engine.metrics.counting(trace):
                    response = await self._answer(request, scope, receive)
                    share = self._hold_reply(len(response.body), trace)
                if share:
                    with closing(share):
                        return await _send_in_chunks(response, trace, scope, send)
        except BerthError as error:
            response = request.errors.response(error)
        except Exception as error:
            log_fault(trace)
            response = request.errors.response(unexpected(error))
        finally:
            if is_counted:
                self._gateway.reserve.leave(trace.key_name, is_surplus=IS_SURPLUS in scope)
        await send(_head(response, trace))
        return await send({"type": "http.response.body", "body": response.body})

    def _admit(self, request: HttpRequest, scope: Scope) -> bool:
        """Give a request the engine that its API key reaches, or refuse it.

        Returns whether the gateway's reserve of connections counts the request.
        """
        gateway, purpose, trace = self._gateway, self._endpoint.purpose, request.trace
        is_surplus = IS_SURPLUS in scope
        if self._needs_key:
            engine = gateway.identify(request.headers.get(b"authorization", b""), trace)
            request.engine, request.is_authorized = engine or request.engine, engine is not None
            if trace.key_name and gateway.reserve.enter(trace.key_name, is_surplus=is_surplus):
                return True
        if is_surplus and purpose not in (Purpose.HEALTH, Purpose.METRICS):
            self._engine.metrics.count(trace, OverloadedError.code)
            limit = gateway.settings.max_connections
            raise OverloadedError(
                f"the server has reached its limit of {limit} connections (--max-connections)", 1
            )
        if not (request.is_authorized or purpose.is_public):
            raise gateway.unauthorized(trace)
        return False

    def _span(self, request: HttpRequest, scope: Scope) -> AbstractContextManager[None]:
        if not (spans := self._gateway.spans):
            return _NO_SPAN
        return spans.http(self._template, scope["scheme"], request)

    async def _answer(self, request: HttpRequest, scope: Scope, receive: Receive) -> HttpResponse:
        """Run the handler. A POST's body is read first, and its work ends if its client leaves."""
        endpoint = self._endpoint
        if endpoint.method != "POST":
            return await endpoint.handler(request)
        task, share = asyncio.current_task(), self._hold_body(request)
        try:
            request.body = await _read_body(scope, receive, share)
            scope[CANCEL_ON_DISCONNECT] = task
            return await endpoint.handler(request)
        except asyncio.CancelledError:
            if not (task and CUT_OFF in scope):
                raise
            task.uncancel()
            raise scope.pop(CUT_OFF) from None
        finally:
            scope.pop(CANCEL_ON_DISCONNECT, None)
            if share:
                share.close()

    def _hold_body(self, request: HttpRequest) -> Share | None:
        """Check a body's headers, and open its share of the pending bytes unless it is small."""
        declared = int(request.headers.get(b"content-length", 0))
        self._gateway.check_body_size(declared)
        if request.headers.get(b"content-encoding", b"identity") != b"identity":
            raise InvalidJsonError(
                "the body is compressed (Content-Encoding). Send it uncompressed."
            )
        if 0 < declared <= SMALL_BYTES:
            return None
        return self._gateway.bodies.open(request.trace.key_name)

    def _hold_reply(self, size: int, trace: Trace) -> Share | None:
        """Check a reply's size, and take its share of the pending bytes unless it is small."""
        self._engine.settings.limits.check_reply(size)
        if size <= SMALL_BYTES:
            return None
        share = self._engine.replies.open(trace.key_name)
        share.add(size)
        return share


async def _read_body(scope: Scope, receive: Receive, share: Share | None) -> bytes:
    """Read a request's body. `share` refuses the chunks that add up to more than a limit."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message["body"]
        if share:
            share.add(len(message["body"]))
        if not message.get("more_body"):
            return bytes(body)
    raise scope.pop(CUT_OFF, ClientLeftError("the client left before it had sent the body"))


def _head(response: HttpResponse, trace: Trace) -> Message:
    headers = [
        (b"content-length", b"%d" % len(response.body)),
        (b"content-type", response.media_type.encode()),
    ]
    for name, value in (*response.headers.items(), *trace_headers(trace)):
        headers.append((name.encode(), value.encode()))
    return {"type": "http.response.start", "status": response.status, "headers": headers}


async def _send_in_chunks(response: HttpResponse, trace: Trace, scope: Scope, send: Send) -> None:
    """Send a large reply as its client takes it. The transport would buffer it all, uncounted."""
    deadline: asyncio.TimerHandle | None = scope.get(START_DEADLINE, lambda: None)()
    await send(_head(response, trace))
    # `send` first waits for the client to take what went before.
    for start in range(0, len(response.body), _CHUNK_BYTES):
        chunk = response.body[start : start + _CHUNK_BYTES]
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body"})
    if deadline:
        deadline.cancel()
