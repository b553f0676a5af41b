"""An ONNX graph and its external weights, in memory, for a runtime that must open no file."""

from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from berth.errors import BerthError, clip
from berth.model.spec import BFLOAT16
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
            if tensor.data_type == onnx.TensorProto.BFLOAT16:
                # Runtimes take no array of bf16, so it is widened here.
                tensor.data_type = onnx.TensorProto.FLOAT
                del self._model.graph.value_info[:]
                data = data.view(BFLOAT16).astype(np.float32).view(np.uint8)
            if tensor.data_type in _PLAIN_TYPES and any(tensor is other for other in own):
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                self.weights[tensor.name] = data.view(dtype).reshape(tensor.dims)
            else:  # Runtimes take no array for these, such as the tensors of a subgraph.
                tensor.raw_data = data.tobytes()
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")

    def serialize(self) -> bytes:
        return bytes(self._model.SerializeToString())

    def split_tables(self) -> Weights:
        """Turns each embedding table into a graph input, and returns the arrays to feed."""
        graph, tables = self._model.graph, {}
        for node in graph.node:
            if node.op_type == "Gather" and (table := self.weights.get(node.input[0])) is not None:
                # Under a new name: a matmul that is tied to it still needs a constant to pack.
                node.input[0] += "/table"
                tables[node.input[0]] = table
        graph.input.extend(_as_input(name, table) for name, table in tables.items())
        used = {name for node in find_all(self._model, onnx.NodeProto) for name in node.input}
        self._remove(self.weights.keys() - used)
        return tables

    def split_weights(self) -> Weights:
        """Turns every weight into a graph input, and returns the arrays to feed."""
        weights = dict(self.weights)
        self._remove(weights)
        self._model.graph.input.extend(_as_input(name, array) for name, array in weights.items())
        return weights

    def _remove(self, names: Collection[str]) -> None:
        # Before IR version 4, every initializer is listed as an input too.
        for values in (self._model.graph.initializer, self._model.graph.input):
            for index in reversed(range(len(values))):
                if values[index].name in names:
                    del values[index]
        self.weights = {name: array for name, array in self.weights.items() if name not in names}


def _as_input(name: str, array: NDArray[Any]) -> onnx.ValueInfoProto:
    dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, dtype, array.shape)


def find_all(message: Message, kind: type[MessageT]) -> Iterator[MessageT]:
    """Yields every `kind`, even inside attributes, subgraphs, functions and sparse tensors."""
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
