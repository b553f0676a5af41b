"""The protocol's gRPC service. Triton's other methods answer UNIMPLEMENTED."""

from dataclasses import dataclass
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceServicer

from berth.engine.engine import Engine, passes
from berth.engine.trace import Trace
from berth.errors import BerthError, InvalidRequestError
from berth.protocols.bodies import JsonParser, written
from berth.protocols.oip import metadata
from berth.protocols.oip.inference import infer
from berth.protocols.oip.tensors import MOST_TENSORS, InputTensor, check_output_parameters

INFERENCE = "inference.GRPCInferenceService"

_MOST_PARAMETERS = 64
_STATUSES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    499: grpc.StatusCode.CANCELLED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def grpc_status(error: BerthError) -> grpc.StatusCode:
    return _STATUSES[error.status]


@dataclass(frozen=True)
class GrpcCall:
    """What a method gets in place of gRPC's context."""

    engine: Engine
    """The engine as the call's API key sees it."""
    context: Any
    trace: Trace


class InferenceService(GRPCInferenceServiceServicer):  # type: ignore[misc]
    """The service's methods. gRPC cancels one when its client leaves or its deadline passes."""

    def __init__(self, parser: JsonParser) -> None:
        self._parser = parser

    async def ServerLive(self, _request: Any, call: GrpcCall) -> Any:
        return messages.ServerLiveResponse(live=passes(call.engine.check_alive))

    async def ServerReady(self, _request: Any, call: GrpcCall) -> Any:
        return messages.ServerReadyResponse(ready=passes(call.engine.check_ready))

    async def ServerMetadata(self, _request: Any, _: GrpcCall) -> Any:
        return messages.ServerMetadataResponse(**metadata.server_metadata())

    async def ModelReady(self, request: Any, call: GrpcCall) -> Any:
        return messages.ModelReadyResponse(
            ready=await metadata.model_is_ready(call.engine, _wanted(request))
        )

    async def ModelMetadata(self, request: Any, call: GrpcCall) -> Any:
        return messages.ModelMetadataResponse(
            **await metadata.model_metadata(call.engine, _wanted(request))
        )

    async def ModelConfig(self, request: Any, call: GrpcCall) -> Any:
        return messages.ModelConfigResponse(
            config=await metadata.model_config(call.engine, _wanted(request))
        )

    async def RepositoryIndex(self, request: Any, call: GrpcCall) -> Any:
        models = await metadata.repository_index(call.engine, only_ready=request.ready)
        return messages.RepositoryIndexResponse(models=models)

    async def ModelInfer(self, request: Any, call: GrpcCall) -> Any:
        with call.engine.metrics.counting(call.trace):
            if len(request.parameters) > _MOST_PARAMETERS:
                raise InvalidRequestError(
                    f"a request may have at most {_MOST_PARAMETERS} parameters"
                )
            done = await infer(
                call.engine,
                self._parser,
                metadata.model_name(request.model_name, request.model_version),
                _inputs(request),
                {name: _value(parameter) for name, parameter in request.parameters.items()},
                [output.name for output in request.outputs],
                call.trace,
                call.context.time_remaining(),
            )
            # Always raw: tritonclient reads nothing else.
            contents = await written(done.count, lambda: [tensor.pack() for tensor in done.outputs])
            # A call ends only once its client has taken the reply.
            reply = call.engine.replies.open(call.trace.key_name)
            call.context.add_done_callback(lambda _: reply.close())
            reply.add(sum(map(len, contents)) + len(request.id))
        return messages.ModelInferResponse(
            model_name=done.model,
            model_version=done.version,
            id=request.id,
            outputs=[tensor.describe() for tensor in done.outputs],
            raw_output_contents=contents,
        )


def _wanted(request: Any) -> str:
    return metadata.model_name(request.name, request.version)


def _inputs(request: Any) -> list[InputTensor]:
    if max(len(request.inputs), len(request.outputs)) > MOST_TENSORS:
        raise InvalidRequestError(f"a request may name at most {MOST_TENSORS} inputs or outputs")
    for output in request.outputs:
        check_output_parameters(output.name, output.parameters)
    contents = request.raw_input_contents or [t.contents.bytes_contents for t in request.inputs]
    if len(contents) != len(request.inputs):
        raise InvalidRequestError("there must be one for each input", field="raw_input_contents")
    return [
        InputTensor(tensor.name, tensor.datatype, tensor.shape, data)
        for tensor, data in zip(request.inputs, contents, strict=True)
    ]


def _value(parameter: Any) -> Any:
    choice = parameter.WhichOneof("parameter_choice")
    return choice and getattr(parameter, choice)
