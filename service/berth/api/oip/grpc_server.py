"""The gRPC listener: the inference service, standard health and reflection, and the API key."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from tritonclient.grpc.service_pb2_grpc import add_GRPCInferenceServiceServicer_to_server

from berth.api.auth import check_bearer
from berth.api.oip.grpc_service import InferenceService, abort
from berth.api.settings import GatewaySettings
from berth.engine.engine import Engine, holds
from berth.errors import BerthError, UnauthorizedError

_INFERENCE = "inference.GRPCInferenceService"
_OPEN_METHODS = (
    f"/{health.SERVICE_NAME}/",
    f"/{_INFERENCE}/ServerLive",
    f"/{_INFERENCE}/ServerReady",
)
_WATCH_SECONDS = 0.25


@asynccontextmanager
async def grpc_listener(engine: Engine, settings: GatewaySettings) -> AsyncIterator[int]:
    """Yields the port. On the way out, calls that were accepted are finished."""
    server = grpc.aio.server(
        interceptors=[_RequireKey(settings.api_key)] if settings.api_key else [],
        options=[
            ("grpc.max_receive_message_length", settings.max_body_bytes),
            ("grpc.so_reuseport", 0),  # Or two servers would silently share a port.
        ],
    )
    statuses = _Health(engine)
    add_GRPCInferenceServiceServicer_to_server(InferenceService(engine), server)
    health_pb2_grpc.add_HealthServicer_to_server(statuses, server)
    reflection.enable_server_reflection(
        [_INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    address = settings.address(settings.grpc_port)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise BerthError(f"cannot listen on {address}. Change --host or --grpc-port.") from error
    await server.start()
    try:
        yield port
    finally:
        statuses.stopping = True
        await server.stop(engine.settings.request_timeout)


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Asks the engine each time. The library's servicer forgets all watchers when one leaves."""

    def __init__(self, engine: Engine) -> None:
        ready = engine.check_ready
        self._checks = {"": ready, _INFERENCE: ready, "liveness": engine.check_alive}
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
        yield self._status(request.service)  # Ending the stream lets the server stop.

    def _status(self, service: str) -> Any:
        if service not in self._checks:
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        serving = holds(self._checks[service]) and not self.stopping
        return health_pb2.HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")


class _RequireKey(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, api_key: str) -> None:
        self._api_key = api_key

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        try:
            if not details.method.startswith(_OPEN_METHODS):
                given = dict(details.invocation_metadata).get("authorization", "")
                check_bearer(given.encode(), self._api_key)
        except UnauthorizedError as error:
            refusal = error

            async def refuse(_requests: Any, context: Any) -> None:
                await abort(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)
