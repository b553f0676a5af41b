"""Limits on HTTP connections that uvicorn lacks: their number, their pace, their headers."""

import asyncio
from http import HTTPStatus
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from berth.api.auth import is_open
from berth.api.errors import error_response
from berth.api.settings import GatewaySettings
from berth.errors import BerthError, HeadersTooLargeError, OverloadedError, SlowClientError

MAX_HEADER_BYTES = 64 * 1024
# A connection past the limit may still be a health probe, and has this long to show it.
_SURPLUS_SECONDS = 2.0


class Connection(HttpToolsProtocol):
    """A request must arrive, and a reply be taken, within the read timeout."""

    def __init__(self, settings: GatewaySettings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = settings.read_timeout
        self._reading: asyncio.TimerHandle | None = None
        self._writing: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = 0
        """None while a body is read."""
        if len(self.connections) >= settings.max_connections:
            self._patience = min(self._patience, _SURPLUS_SECONDS)
            self.app = _only_health(self.app, settings.max_connections)
            self.deadline = 0  # No keep-alive.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._reading, self._writing)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > MAX_HEADER_BYTES:
            self._refuse(
                HeadersTooLargeError(f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")
            )
        elif self._header_bytes != 0 or not self._answering:
            self._await_request()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if self._reading:
            self._reading.cancel()
            self._reading = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(self._patience, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    @property
    def _answering(self) -> bool:
        """Whether a request that has arrived whole awaits its reply."""
        cycle = self.cycle
        return bool(self.pipeline or (cycle and not (cycle.more_body or cycle.response_complete)))

    def _await_request(self) -> None:
        self._reading = self._reading or self.loop.call_later(self._patience, self._time_out)

    def _time_out(self) -> None:
        self._reading = None
        if self._answering:  # A pipelined request is not read until its turn.
            self._await_request()
        elif self._header_bytes == 0:
            self.transport.close()
        else:
            self._refuse(SlowClientError.after(self._patience))

    def _refuse(self, error: BerthError) -> None:
        answered = self._header_bytes is None and self.cycle.response_started
        if not (answered or self.transport.is_closing()):
            response = error_response(error)
            lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()]
            lines += [b": ".join(header) for header in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"connection: close", b"", response.body]))
        self.transport.close()


def _only_health(app: ASGIApp, limit: int) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if is_open(scope["path"]):
            return await app(scope, receive, send)
        message = f"the server has its limit of {limit} connections (--max-connections)"
        return await error_response(OverloadedError(message, 1), scope["path"])(
            scope, receive, send
        )

    return guarded
