"""An ONNX graph and its external weights, in memory, for a runtime that must open no file."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from berth.errors import BerthError, clip
from berth.repository.contents import Contents
from berth.repository.layout import GRAPH_FILE

Weights = dict[str, NDArray[Any]]
MessageT = TypeVar("MessageT", bound=Message)

_PLAIN_TYPES = {
    getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "INT8", "UINT8", "INT64")
}


class OnnxGraph:
    def __init__(self, contents: Contents) -> None:
        self._model = onnx.load_from_string(contents[GRAPH_FILE].tobytes())
        self.weights: Weights = {}
        """The external initializers, as views of `contents`."""
        own = list(self._model.graph.initializer)
        for tensor in filter(uses_external_data, find_all(self._model, onnx.TensorProto)):
            data = _external_data(tensor, contents)
            if tensor.data_type in _PLAIN_TYPES and any(tensor is other for other in own):
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                self.weights[tensor.name] = data.view(dtype).reshape(tensor.dims)
            else:  # Runtimes take no array for these, such as the tensors of a subgraph.
                tensor.raw_data = data.tobytes()
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")

    def serialize(self) -> bytes:
        return bytes(self._model.SerializeToString())

    def tables(self) -> list[str]:
        """The weights that are only gathered from: embedding tables."""
        others = {
            name
            for node in find_all(self._model, onnx.NodeProto)
            for name in node.input[1 if node.op_type == "Gather" else 0 :]
        }
        return [name for name in self.weights if name not in others]

    def make_inputs(self, names: list[str]) -> Weights:
        """Turn these weights into inputs of the graph, and return what they must be given."""
        graph, moved = self._model.graph, {name: self.weights.pop(name) for name in names}
        declared = {value.name for value in graph.input}  # Before IR 4, every initializer is.
        for tensor in [tensor for tensor in graph.initializer if tensor.name in moved]:
            if tensor.name not in declared:
                value = onnx.helper.make_tensor_value_info(
                    tensor.name, tensor.data_type, tensor.dims
                )
                graph.input.append(value)
            graph.initializer.remove(tensor)
        return moved


def find_all(message: Message, kind: type[MessageT]) -> Iterator[MessageT]:
    """At any depth: in attributes, subgraphs, functions and sparse tensors as well."""
    if isinstance(message, kind):
        yield message
    if not isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    yield from find_all(child, kind)


def _external_data(tensor: onnx.TensorProto, contents: Contents) -> NDArray[np.uint8]:
    place = ExternalDataInfo(tensor)
    if place.location not in contents:
        raise BerthError(f"its graph keeps weights in {clip(place.location)!r}, with no checksum.")
    return contents[place.location][place.offset :][: place.length]
