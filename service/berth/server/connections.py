"""HTTP connections: their number, timeouts, header size, writes, disconnects and upgrade offers.

This subclasses uvicorn's protocol, as its settings have no read or write timeout, no header limit
for httptools, and no connection limit that spares health checks.
"""

import asyncio
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from berth.engine.metrics import Metrics
from berth.engine.peers import SharedCounter
from berth.engine.trace import Trace
from berth.errors import BerthError, ClientLeftError, HeadersTooLargeError, SlowClientError
from berth.protocols.http import BERTH_ERRORS
from berth.server.settings import GatewaySettings

# Keys of a request's ASGI scope, through which its connection and the application cooperate.
IS_SURPLUS = "berth.is_surplus"
"""Present if the connection is past `--max-connections`."""
START_DEADLINE = "berth.start_deadline"
"""A function that starts the timer which cuts off a client that is slow to take its reply."""
CANCEL_ON_DISCONNECT = "berth.cancel_on_disconnect"
"""The task to cancel if the client leaves. ASGI's own way takes a second task for each request."""
CUT_OFF = "berth.cut_off"
"""The error that tells why the connection closed before the request was answered."""

_MAX_HEADER_BYTES = 64 * 1024
# A connection past the limit may still be a health probe, and has this long to show it.
_SURPLUS_SECONDS = 2.0
# A pooled client does not answer TLS's close_notify, for which the event loop would wait 30 s.
_TLS_CLOSE_SECONDS = 3


class _Parser(httptools.HttpRequestParser):
    """A parser that reads a request which offers to upgrade as if it had not.

    Java's HttpClient and `curl --http2` offer HTTP/2 on every cleartext request. httptools stops at
    the end of such a request's headers, and uvicorn would go on without its body.
    """

    plain_head = b""
    """The request head just read, without its Upgrade header, to be parsed again."""

    def drop_offer(self, url: bytes, headers: list[tuple[bytes, bytes]]) -> None:
        start = b"%b %b HTTP/%b" % (self.get_method(), url, self.get_http_version().encode())
        kept = (b": ".join(header) for header in headers if header[0] != b"upgrade")
        self.plain_head = b"\r\n".join([start, *kept, b"", b""])

    def feed_data(self, data: Any) -> None:
        while True:
            try:
                return super().feed_data(data)
            except httptools.HttpParserUpgrade as stop:
                if not self.plain_head:
                    raise
                data, self.plain_head = self.plain_head + data[stop.args[0] :], b""


class _ReplyTransport:
    """A transport that holds a reply's head until its body, and sends both in one write.

    uvicorn writes each on its own, which costs a second system call and a second packet.
    """

    def __init__(self, transport: asyncio.Transport, *, has_body: bool) -> None:
        self._transport, self._awaits_head, self._head = transport, has_body, b""
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        # A client that asks for 100 Continue waits for it before it sends its own body.
        if self._awaits_head and not data.startswith(b"HTTP/1.1 100 "):
            self._awaits_head, self._head = False, data
        else:
            self._transport.write(self._head + data)
            self._head = b""


class Connection(HttpToolsProtocol):
    """A connection on which a request must arrive, and a reply be taken, within the timeout."""

    parser: _Parser

    def __init__(
        self, settings: GatewaySettings, metrics: Metrics, counter: SharedCounter, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self.parser = _Parser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own.
        self._metrics, self._timeout, self._counter = metrics, settings.read_timeout, counter
        self._reading: asyncio.TimerHandle | None = None
        self._writing: asyncio.TimerHandle | None = None
        self._running: Any = None
        self._in_body = False
        self._header_bytes = 0
        """The size so far of the headers or trailers that are arriving."""
        self._is_surplus = counter.others + len(self.connections) >= settings.max_connections
        if self._is_surplus:
            self._timeout = min(self._timeout, _SURPLUS_SECONDS)
            self.deadline = 0  # No keep-alive.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._counter.publish(len(self.connections))
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._reading, self._writing)):
            timer.cancel()
        # uvicorn tells only the last request of a pipeline, and not the one being answered.
        self.cycle = self._running or self.cycle
        super().connection_lost(exc)
        if self._running and (task := self._running.scope.get(CANCEL_ON_DISCONNECT)):
            self._running.scope[CUT_OFF] = ClientLeftError("the client left before it was answered")
            task.cancel()
        self._counter.publish(len(self.connections))

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES:
            message = f"the headers are over the limit of {_MAX_HEADER_BYTES} bytes"
            self._refuse(HeadersTooLargeError(message))
        elif self._in_body or self._header_bytes or not self._answering:
            self._await_request()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
            self.parser.drop_offer(self.url, self.headers)
            return
        self._in_body, self._header_bytes = True, 0
        scope: Any = self.scope
        scope[START_DEADLINE] = self._start_deadline
        if self._is_surplus:
            scope[IS_SURPLUS] = True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.plain_head:
            return
        self._in_body, self._header_bytes = False, 0
        if self._reading:
            self._reading.cancel()
            self._reading = None
        if not self.pipeline:
            # uvicorn pauses reading after a large chunk, and would then not see the client leave.
            self.flow.resume_reading()
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self._start_deadline()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https":
            self._abort_once_closed()

    @property
    def _answering(self) -> bool:
        """Whether a request that has arrived whole awaits its reply."""
        cycle = self.cycle
        return bool(self.pipeline or (cycle and not (cycle.more_body or cycle.response_complete)))

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._running = cycle
        cycle.transport = _ReplyTransport(self.transport, has_body=cycle.scope["method"] != "HEAD")
        super()._start_asgi_task(cycle, app)

    def _start_deadline(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self._timeout, self.transport.abort)

    def _abort_once_closed(self) -> None:
        if self.transport.is_closing():
            self.loop.call_later(_TLS_CLOSE_SECONDS, self.transport.abort)
        elif self in self.connections:
            self.loop.call_later(0.1, self._abort_once_closed)

    def _await_request(self) -> None:
        self._reading = self._reading or self.loop.call_later(self._timeout, self._time_out)

    def _time_out(self) -> None:
        self._reading = None
        if self._answering:  # A pipelined request is not read until its turn.
            self._await_request()
        elif self._in_body or self._header_bytes:
            self._refuse(SlowClientError.after(self._timeout))
        else:
            self.transport.close()

    def _refuse(self, error: BerthError) -> None:
        if self._in_body:
            self.cycle.scope[CUT_OFF] = error  # type: ignore[literal-required]  # The app counts it.
        else:
            self._metrics.count(Trace(), error.code)
        if not ((self._in_body and self.cycle.response_started) or self.transport.is_closing()):
            body = BERTH_ERRORS.response(error).body
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-length: {len(body)}\r\ncontent-type: application/json\r\n"
                "connection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
