"""The protocol's gRPC service. Triton's other methods answer UNIMPLEMENTED."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceServicer

from berth.api.oip import metadata
from berth.api.oip.inference import infer
from berth.api.oip.tensors import MOST_TENSORS, InputTensor
from berth.engine.engine import Engine, holds
from berth.errors import BerthError, InvalidRequestError, OverloadedError

_STATUSES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
# The message travels in a header, which clients limit to 8 KB.
_LONGEST_MESSAGE = 2000


async def abort(context: Any, error: BerthError) -> None:
    trailers = [("berth-code", error.code)]
    if isinstance(error, OverloadedError):
        trailers.append(("retry-after", str(error.retry_after)))
    message = (
        str(error).encode(errors="backslashreplace")[:_LONGEST_MESSAGE].decode(errors="ignore")
    )
    await context.abort(_STATUSES[error.status], message, tuple(trailers))


def _method(body: Callable[[Any, Any], Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @wraps(body)
    async def method(self: Any, request: Any, context: Any) -> Any:
        try:
            return await body(self, request)
        except BerthError as error:
            await abort(context, error)

    return method


class InferenceService(GRPCInferenceServiceServicer):  # type: ignore[misc]
    """gRPC cancels a method when its client leaves or its deadline passes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @_method
    async def ServerLive(self, _: Any) -> Any:
        return messages.ServerLiveResponse(live=holds(self._engine.check_alive))

    @_method
    async def ServerReady(self, _: Any) -> Any:
        return messages.ServerReadyResponse(ready=holds(self._engine.check_ready))

    @_method
    async def ServerMetadata(self, _: Any) -> Any:
        return messages.ServerMetadataResponse(**metadata.server_metadata())

    @_method
    async def ModelReady(self, request: Any) -> Any:
        return messages.ModelReadyResponse(
            ready=metadata.model_is_ready(self._engine, _wanted(request))
        )

    @_method
    async def ModelMetadata(self, request: Any) -> Any:
        return messages.ModelMetadataResponse(
            **metadata.model_metadata(self._engine, _wanted(request))
        )

    @_method
    async def ModelConfig(self, request: Any) -> Any:
        return messages.ModelConfigResponse(
            config=metadata.model_config(self._engine, _wanted(request))
        )

    @_method
    async def RepositoryIndex(self, request: Any) -> Any:
        models = metadata.repository_index(self._engine, only_ready=request.ready)
        return messages.RepositoryIndexResponse(models=models)

    @_method
    async def ModelInfer(self, request: Any) -> Any:
        with self._engine.metrics.trace() as trace:
            done = await infer(
                self._engine,
                metadata.model_name(request.model_name, request.model_version),
                _inputs(request),
                {name: _value(parameter) for name, parameter in request.parameters.items()},
                [output.name for output in request.outputs],
                trace,
            )
        # Always raw: tritonclient reads nothing else.
        return messages.ModelInferResponse(
            model_name=done.model,
            model_version=done.version,
            id=request.id,
            outputs=[tensor.describe() for tensor in done.outputs],
            raw_output_contents=[tensor.pack() for tensor in done.outputs],
        )


def _wanted(request: Any) -> str:
    return metadata.model_name(request.name, request.version)


def _inputs(request: Any) -> list[InputTensor]:
    if max(len(request.inputs), len(request.outputs)) > MOST_TENSORS:
        raise InvalidRequestError(f"a request may name at most {MOST_TENSORS} inputs or outputs")
    contents = request.raw_input_contents or [t.contents.bytes_contents for t in request.inputs]
    if len(contents) != len(request.inputs):
        raise InvalidRequestError("raw_input_contents: there must be one for each input")
    return [
        InputTensor(tensor.name, tensor.datatype, tensor.shape, data)
        for tensor, data in zip(request.inputs, contents, strict=True)
    ]


def _value(parameter: Any) -> Any:
    choice = parameter.WhichOneof("parameter_choice")
    return choice and getattr(parameter, choice)
