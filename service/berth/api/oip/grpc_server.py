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
_HEALTH_SECONDS = 0.25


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
    statuses = health.aio.HealthServicer()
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
    reporter = asyncio.create_task(_report_health(engine, statuses))
    await server.start()
    try:
        yield port
    finally:
        reporter.cancel()
        await statuses.enter_graceful_shutdown()
        stopping = asyncio.create_task(server.stop(engine.settings.request_timeout))
        # Health watchers never hang up, so wait only for the engine's work, and for its replies.
        while not stopping.done() and engine.requests_in_flight:
            await asyncio.wait([stopping], timeout=_HEALTH_SECONDS)
        await asyncio.gather(stopping, server.stop(grace=2))


async def _report_health(engine: Engine, statuses: Any) -> None:
    checks = {
        "": engine.check_ready,
        _INFERENCE: engine.check_ready,
        "liveness": engine.check_alive,
    }
    response = health_pb2.HealthCheckResponse
    while True:
        for service, check in checks.items():
            await statuses.set(service, response.SERVING if holds(check) else response.NOT_SERVING)
        await asyncio.sleep(_HEALTH_SECONDS)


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
