"""The gRPC listener: its port, standard health and reflection, and the checks around each call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from tritonclient.grpc.service_pb2_grpc import add_GRPCInferenceServiceServicer_to_server

from berth.engine.admission import Share
from berth.engine.engine import Engine, passes
from berth.engine.trace import Trace
from berth.errors import (
    BerthError,
    InvalidRequestError,
    OverloadedError,
    SlowClientError,
    unexpected,
)
from berth.protocols.oip.grpc_service import INFERENCE, GrpcCall, InferenceService, grpc_status
from berth.server.gateway import Gateway
from berth.server.tracing import REQUEST_ID, ROUTING_KEY, log_fault, start_trace, trace_headers

_WATCH_SECONDS = 0.25
_FLUSH_SECONDS = 1
# The message travels in a header, which clients limit to 8 KB.
_LONGEST_MESSAGE = 2000
# A message's size is known only once it is in memory. So few are read at a time.
_READS_PER_CONNECTION = 4
_OPEN_METHODS = ("/grpc.health.v1.Health/", f"/{INFERENCE}/ServerLive", f"/{INFERENCE}/ServerReady")


class GrpcListener:
    """The gRPC server, bound to its port."""

    def __init__(self, gateway: Gateway) -> None:
        settings = gateway.settings
        timeout_ms = int(settings.read_timeout * 1000)
        options = {
            "grpc.max_receive_message_length": settings.max_body_bytes,
            # Only workers reuse the port, or two servers would silently share it.
            "grpc.so_reuseport": int(settings.workers > 1),
            "grpc.max_allowed_incoming_connections": -(
                -settings.max_connections // settings.workers
            ),
            "grpc.max_concurrent_streams": settings.max_connections,
            "grpc.http2.bdp_probe": 0,  # Or whole messages are buffered before they are read.
            "grpc.server_handshake_timeout_ms": timeout_ms,
            # A client that no longer reads answers no ping either.
            "grpc.keepalive_time_ms": timeout_ms,
            "grpc.keepalive_timeout_ms": timeout_ms,
        }
        if settings.max_connection_age:
            options["grpc.max_connection_age_ms"] = settings.max_connection_age * 1000
        self._calls = _Interceptor(gateway)
        self._server = server = grpc.aio.server(
            interceptors=[self._calls], options=list(options.items())
        )
        self._health = _Health(gateway.engine)
        add_GRPCInferenceServiceServicer_to_server(InferenceService(gateway.parser), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            [INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        address = settings.address(settings.grpc_port)
        try:
            self.port: int = (
                server.add_secure_port(address, settings.tls.grpc_credentials())
                if settings.tls
                else server.add_insecure_port(address)
            )
        except RuntimeError as error:
            raise BerthError(
                f"cannot listen on {address}. Change --host or --grpc-port."
            ) from error

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace: float | None) -> None:
        """Close the port, and give accepted calls `grace` seconds to finish."""
        self._health.stopping = True
        stopping = asyncio.create_task(self._server.stop(grace))
        # Any other stream that is left open, such as reflection's, would take all of the grace.
        idle = False
        while not (await asyncio.wait([stopping], timeout=_FLUSH_SECONDS))[0]:
            if idle and not self._calls.in_progress:
                await self._server.stop(None)
            idle = not self._calls.in_progress


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """The health service. The library's own servicer forgets all watchers when one leaves."""

    def __init__(self, engine: Engine) -> None:
        ready = engine.check_ready
        self._checks = {"": ready, INFERENCE: ready, "liveness": engine.check_alive}
        self.stopping = False

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service not in self._checks:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return self._status(request.service)

    async def Watch(self, request: Any, _context: Any) -> AsyncIterator[Any]:
        told = None
        while not self.stopping:
            if (status := self._status(request.service)) != told:
                yield (told := status)
            await asyncio.sleep(_WATCH_SECONDS)
        # Ending the stream lets the server stop.
        if (status := self._status(request.service)) != told:
            yield status

    def _status(self, service: str) -> Any:
        if service not in self._checks:
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        serving = passes(self._checks[service]) and not self.stopping
        return health_pb2.HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")


class _Interceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Gives each call its id, checks its API key and limits, and turns errors into statuses."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._settings = gateway, gateway.settings
        self._reading: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.in_progress = 0

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        metadata = dict(details.invocation_metadata)
        trace = start_trace(metadata.get(REQUEST_ID, ""), metadata.get(ROUTING_KEY, ""))
        gateway, spans = self._gateway, self._gateway.spans
        engine = gateway.keyless_engine
        if gateway.keys.are_required and not details.method.startswith(_OPEN_METHODS):
            given = metadata.get("authorization", "").encode(errors="replace")
            if not (reached := gateway.identify(given, trace)):
                refuse = partial(_refuse, gateway.unauthorized(trace), trace)
                return grpc.stream_stream_rpc_method_handler(refuse)
            engine = reached
        handler = await continuation(details)
        service, _, method = details.method.removeprefix("/").partition("/")
        if service != INFERENCE or method not in vars(InferenceService) or not handler:
            return handler

        # A stream is the same on the wire as a unary call, and lets the read have a timeout.
        async def call(_messages: Any, context: Any) -> Any:
            self.in_progress += 1
            context.add_done_callback(self._note_end)
            try:
                if spans and method == "ModelInfer":
                    with spans.grpc(f"{service}/{method}", metadata, trace):
                        reply = await self._answer(handler, GrpcCall(engine, context, trace))
                else:
                    reply = await self._answer(handler, GrpcCall(engine, context, trace))
            except BerthError as error:
                await _abort(context, error, trace)
            except Exception as error:
                log_fault(trace)
                await _abort(context, unexpected(error), trace)
            context.set_trailing_metadata(trace_headers(trace))
            return reply

        return grpc.stream_unary_rpc_method_handler(call, None, handler.response_serializer)

    async def _answer(self, handler: Any, call: GrpcCall) -> Any:
        with closing(self._gateway.bodies.open(call.trace.key_name)) as share:
            try:
                request = await self._read(handler, call.context, share)
            except BerthError as error:
                call.engine.metrics.count(call.trace, error.code)
                raise
            return await handler.unary_unary(request, call)

    async def _read(self, handler: Any, context: Any, share: Share) -> Any:
        turn = self._reading.setdefault(context.peer(), asyncio.Semaphore(_READS_PER_CONNECTION))
        try:
            async with asyncio.timeout(self._settings.read_timeout), turn:
                message = await context.read()
        except TimeoutError:
            raise SlowClientError.after(self._settings.read_timeout) from None
        if message is grpc.aio.EOF:
            raise InvalidRequestError("the call has no message")
        try:
            share.add(len(message))
            return handler.request_deserializer(message)
        except DecodeError:
            raise InvalidRequestError(
                "the message is not a valid protobuf for this method"
            ) from None
        finally:
            del message  # An error's traceback would keep it until the next garbage collection.

    def _note_end(self, _context: Any) -> None:
        self.in_progress -= 1


async def _refuse(error: BerthError, trace: Trace, _messages: Any, context: Any) -> None:
    await _abort(context, error, trace)


async def _abort(context: Any, error: BerthError, trace: Trace) -> NoReturn:  # type: ignore[misc]
    trailers = [("berth-code", error.code), *trace_headers(trace)]
    if isinstance(error, OverloadedError):
        trailers.append(("retry-after", str(error.retry_after)))
    message = str(error).encode(errors="backslashreplace")[:_LONGEST_MESSAGE]
    await context.abort(grpc_status(error), message.decode(errors="ignore"), tuple(trailers))
