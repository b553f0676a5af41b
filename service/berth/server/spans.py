"""OpenTelemetry spans for predictions. `open_spans` imports this only if they are wanted."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from berth import __version__
from berth.engine.trace import Trace
from berth.errors import BerthError, ClientLeftError
from berth.protocols.http import HttpRequest
from berth.protocols.oip.grpc_service import grpc_status
from berth.server.tracing import stages_of

logger = logging.getLogger(__name__)

_FLUSH_SECONDS = 3
# The conventions count these against a gRPC server, and any other status against its client.
_GRPC_SERVER_FAULTS = {"DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE"}

_Finish = Callable[[Span, BerthError | None], None]
"""Records in a span the status that its transport reports for an error, or for success."""


class Spans:
    """Records spans. The SDK reads the standard variables, and sends from a thread."""

    def __init__(self, exporter_module: str) -> None:
        # This logger would quote a caller's malformed `tracestate`.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        service = {"service.name": "berth", "service.version": __version__}
        resource = Resource.create(service).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = import_module(exporter_module).OTLPSpanExporter()
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("berth", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        """Flush the last spans. The SDK alone would wait 30 s for an unavailable collector."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)
        if flushing.is_alive():
            logger.warning("The collector did not take the last spans in %d s.", _FLUSH_SECONDS)

    def http(self, route: str, scheme: str, request: HttpRequest) -> AbstractContextManager[None]:
        """A span around an HTTP prediction. `route` is the template of its path."""
        attributes = {
            "http.request.method": "POST",
            "http.route": route,
            # The conventions require a path, and allow what a caller filled in to be scrubbed.
            "url.path": route.format_map(dict.fromkeys(request.path_params, "REDACTED")),
            "url.scheme": scheme,
        }
        headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in request.headers.items()}

        def finish(span: Span, error: BerthError | None) -> None:
            if not isinstance(error, ClientLeftError):  # A client that left was sent no status.
                status = request.errors.status(error) if error else 200
                span.set_attribute("http.response.status_code", status)
            if error and error.status >= 500:
                _mark_failed(span, error)

        return self._recording(f"POST {route}", attributes, headers, request.trace, finish)

    def grpc(
        self, method: str, metadata: Mapping[str, str], trace: Trace
    ) -> AbstractContextManager[None]:
        """A span around a gRPC prediction."""

        def finish(span: Span, error: BerthError | None) -> None:
            status = grpc_status(error).name if error else "OK"
            # The stable conventions renamed the first to the second. Collectors know either.
            span.set_attributes({"rpc.response.status_code": status, "rpc.status_code": status})
            if error and status in _GRPC_SERVER_FAULTS:
                _mark_failed(span, error)

        attributes = {"rpc.system.name": "grpc", "rpc.method": method}
        return self._recording(method, attributes, metadata, trace, finish)

    @contextmanager
    def _recording(
        self,
        name: str,
        attributes: dict[str, str],
        headers: Mapping[str, str],
        trace: Trace,
        finish: _Finish,
    ) -> Iterator[None]:
        began = time.time_ns() - _nanoseconds(trace.elapsed)
        caller = self._propagator.extract(headers, Context())
        span = self._tracer.start_span(name, caller, SpanKind.SERVER, attributes, start_time=began)

        def end(error: BerthError | None) -> None:
            if span.is_recording():
                ended = began + _nanoseconds(trace.elapsed)
                _describe(span, trace, error)
                finish(span, error)
                self._add_stages(span, trace, began)
                span.end(ended)

        try:
            yield
        except BaseException as error:
            fallback = ClientLeftError if isinstance(error, asyncio.CancelledError) else BerthError
            end(error if isinstance(error, BerthError) else fallback())
            raise
        end(None)

    def _add_stages(self, span: Span, trace: Trace, request_began: int) -> None:
        """Add a child span for each stage, working back from the end of the last one."""
        parent = set_span_in_context(span, Context())
        ended = request_began + _nanoseconds(trace.decoded or trace.load)
        for name, seconds in reversed(stages_of(trace).items()):
            began = ended - _nanoseconds(seconds)
            self._tracer.start_span(name, parent, start_time=began).end(ended)
            ended = began


def _describe(span: Span, trace: Trace, error: BerthError | None) -> None:
    """Set Berth's own attributes. An error's message is left out: it may quote the request."""
    known = {
        "berth.request_id": trace.request_id,
        "berth.model": trace.model,
        "berth.version": trace.version and int(trace.version),
        "berth.task": trace.task,
        "berth.key": trace.key_name,
        "berth.code": error.code if error else "ok",
    }
    span.set_attributes({name: value for name, value in known.items() if value})


def _mark_failed(span: Span, error: BerthError) -> None:
    span.set_attribute("error.type", error.code)
    span.set_status(StatusCode.ERROR)


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
