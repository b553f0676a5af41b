"""The protocol's REST routes, with Triton's binary tensor extension."""

from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from berth.errors import InvalidRequestError, NotReadyError
from berth.protocols.bodies import json_of, written
from berth.protocols.http import Endpoint, HttpRequest, HttpResponse, Purpose, json_response
from berth.protocols.oip import metadata
from berth.protocols.oip.inference import Inference, infer
from berth.protocols.oip.tensors import MOST_TENSORS, InputTensor, check_output_parameters
from berth.tasks.base import Text, validate, with_example

_JSON_LENGTH = "Inference-Header-Content-Length"

_Object = dict[str, Any]


class TensorParameters(BaseModel, extra="allow"):
    binary_data_size: int | None = Field(None, ge=0)
    binary_data: bool | None = None


class InferInput(BaseModel):
    name: Text
    datatype: Text
    shape: list[int] = Field(fail_fast=True)
    data: list[Any] = []
    parameters: TensorParameters | None = None


class InferOutput(BaseModel):
    name: Text
    parameters: TensorParameters | None = None


class InferRequest(BaseModel):
    model_config = with_example(
        inputs=[{"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": ["A warm film."]}]
    )

    id: Text | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[InferInput] = Field(max_length=MOST_TENSORS, fail_fast=True)
    outputs: list[InferOutput] | None = Field(None, max_length=MOST_TENSORS, fail_fast=True)


class IndexRequest(BaseModel):
    ready: bool = False


def endpoints() -> list[Endpoint]:
    oip = partial(Endpoint, reply_type=_Object, tag="Open Inference Protocol")
    get, post = partial(oip, "GET"), partial(oip, "POST")
    index = list[dict[str, str]]
    listed = [
        get("/v2", _server, "Describe the server"),
        get("/v2/health/live", _live, "Liveness", purpose=Purpose.HEALTH),
        get("/v2/health/ready", _ready, "Readiness", purpose=Purpose.HEALTH),
        post("/v2/repository/index", _index, "List the models", IndexRequest, reply_type=index),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        listed += [
            post(f"{model}/infer", _infer, "Run a model", InferRequest, purpose=Purpose.INFERENCE),
            get(model, _model, "Describe a model"),
            get(f"{model}/config", _config, "A model's configuration"),
            get(f"{model}/ready", _model_ready, "A model's readiness"),
        ]
    return listed


async def _server(_: HttpRequest) -> HttpResponse:
    return json_response(metadata.server_metadata())


async def _live(request: HttpRequest) -> HttpResponse:
    request.engine.check_alive()
    return json_response({"live": True})


async def _ready(request: HttpRequest) -> HttpResponse:
    request.check_ready()
    return json_response({"ready": True})


async def _index(request: HttpRequest) -> HttpResponse:
    asked = validate(IndexRequest, request.json() if request.body else {})
    return json_response(await metadata.repository_index(request.engine, only_ready=asked.ready))


async def _model(request: HttpRequest) -> HttpResponse:
    return json_response(await metadata.model_metadata(request.engine, _wanted(request)))


async def _config(request: HttpRequest) -> HttpResponse:
    return json_response(await metadata.model_config(request.engine, _wanted(request)))


async def _model_ready(request: HttpRequest) -> HttpResponse:
    engine = request.engine
    if not engine.catalog.has_started:
        engine.check_ready()
    found = await engine.router.find(_wanted(request))
    if not await metadata.model_is_ready(engine, _wanted(request)):
        raise NotReadyError(f"{found.reference} is not ready")
    return json_response({"name": found.name, "ready": True})


async def _infer(request: HttpRequest) -> HttpResponse:
    asked, inputs = _split(request)
    names = [output.name for output in asked.outputs or ()]
    wanted, parameters = _wanted(request), asked.parameters or {}
    done = await infer(
        request.engine, request.parser, wanted, inputs, parameters, names, request.trace
    )
    return await written(done.count, lambda: _respond(asked, done))


def _wanted(request: HttpRequest) -> str:
    return metadata.model_name(request.path_params["name"], request.path_params.get("version", ""))


def _split(request: HttpRequest) -> tuple[InferRequest, list[InputTensor]]:
    """Split the body into its JSON, which comes first, and each binary tensor's bytes in turn."""
    body = request.body
    declared = request.headers.get(_JSON_LENGTH.lower().encode(), b"%d" % len(body))
    if not (declared.isdigit() and len(declared) < 20 and int(declared) <= len(body)):
        raise InvalidRequestError(f"{_JSON_LENGTH} must be a number of bytes within the body")
    start = int(declared)
    asked = validate(InferRequest, request.parser.parse(body[:start]))
    for output in asked.outputs or ():
        if output.parameters:
            check_output_parameters(output.name, output.parameters.model_fields_set)
    inputs = []
    for tensor in asked.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        data = tensor.data if size is None else body[start : start + size]
        inputs.append(InputTensor(tensor.name, tensor.datatype, tensor.shape, data))
        start += size or 0
    if start != len(body):
        raise InvalidRequestError(
            "the sizes do not add up to the number of bytes after the JSON",
            field="binary_data_size",
        )
    return asked, inputs


def _respond(asked: InferRequest, done: Inference) -> HttpResponse:
    by_default = bool((asked.parameters or {}).get("binary_data_output"))
    choices = {o.name: o.parameters.binary_data for o in asked.outputs or () if o.parameters}
    outputs, blobs = [], []
    for tensor in done.outputs:
        choice = choices.get(tensor.name)
        if by_default if choice is None else choice:
            blobs.append(tensor.pack())
            outputs.append(tensor.describe() | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            outputs.append(tensor.describe() | {"data": tensor.values()})
    reply = {
        "model_name": done.model,
        "model_version": done.version,
        "id": asked.id or "",
        "outputs": outputs,
    }
    if not blobs:
        return json_response(reply)
    head = json_of(reply)
    headers = {_JSON_LENGTH: str(len(head))}
    return HttpResponse(b"".join([head, *blobs]), "application/octet-stream", headers=headers)
