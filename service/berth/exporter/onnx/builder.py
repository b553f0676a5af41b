"""A graph under construction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnxscript import GraphBuilder

from berth import __version__
from berth.backends.base import Floats
from berth.repository.layout import GRAPH_FILE, WEIGHTS_FILE
from berth.repository.manifest import TensorSpec

# The first opset with LayerNormalization: old enough for every Triton and TensorRT in use.
OPSET = 17
_IR_VERSION = 8
_PAGE_BYTES = 4096

Value = ir.Value

_DATA_TYPES = {"int64": ir.DataType.INT64, "float32": ir.DataType.FLOAT}


class Role(Enum):
    """What a linear layer is for, by which a precision chooses how to treat it."""

    ATTENTION = auto()
    EXPAND = auto()
    CONTRACT = auto()
    DECODER = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Affine:
    """The weight and bias of a linear layer (`[out, in]`, as torch keeps it) or a LayerNorm."""

    name: str
    weight: Floats
    bias: Floats
    role: Role = Role.OTHER
    input_floor: float | None = None
    """A value that the layer's input never falls below, where one is known."""


class _Operators(Protocol):
    def __getattr__(self, op_type: str) -> Callable[..., Value]: ...


class Graph:
    """`op.Add(x, y)` appends a node. Python numbers and lists become constants.

    This graph is in fp32. Other precisions override `linear` and `lookup`.
    """

    def __init__(self) -> None:
        self._continue(ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="berth"))
        self._ir_version = _IR_VERSION

    def adopt(self, model: ir.Model) -> None:
        """Start from another graph's nodes and weights, in its opset, with no inputs or outputs."""
        model.graph.inputs.clear()
        model.graph.outputs.clear()
        values = ir.convenience.create_value_mapping(model.graph)
        ir.convenience.rename_values(list(values.values()), [f"own {name}" for name in values])
        self._continue(model.graph)
        self._ir_version = max(model.ir_version, _IR_VERSION)

    def _continue(self, graph: ir.Graph) -> None:
        self._graph, self._builder = graph, GraphBuilder(graph)
        self.op: _Operators = self._builder.op

    def input(self, spec: TensorSpec) -> Value:
        return self._builder.input(spec.name, _DATA_TYPES[spec.dtype], spec.shape)

    def output(self, spec: TensorSpec, value: Value) -> None:
        value.dtype, value.shape = _DATA_TYPES[spec.dtype], ir.Shape(spec.shape)
        self._builder.add_output(value, spec.name)

    def weight(self, name: str, array: NDArray[Any]) -> Value:
        """A name that is used again gives the same tensor, which is how weights are tied."""
        name = f"{name} {array.dtype}"
        if name in self._graph.initializers:
            return self._graph.initializers[name]
        return self._builder.initializer(ir.tensor(np.asarray(array, order="C"), name=name))

    def integers(self, values: int | Sequence[int]) -> Value:
        return self.weight(str(values), np.array(values, np.int64))

    def along(self, op_type: str, x: Value, axis: int, **attributes: int) -> Value:
        """An operator whose `axes` are an attribute in some opsets, and an input in later ones."""
        operator: Callable[..., Value] = getattr(self.op, op_type)
        if "axes" in onnx.defs.get_schema(op_type, self._graph.opset_imports[""]).attributes:
            return operator(x, axes=[axis], **attributes)
        return operator(x, self.integers([axis]), **attributes)

    def linear(self, x: Value, layer: Affine) -> Value:
        """`x` is `[rows, in]`."""
        weight = self.weight(f"{layer.name}.weight", layer.weight)
        return self.op.Gemm(x, weight, self.weight(f"{layer.name}.bias", layer.bias), transB=1)

    def lookup(self, name: str, table: Floats, ids: Value) -> Value:
        return self.op.Gather(self.weight(f"{name}.weight", table), ids)

    def save(self, folder: Path) -> None:
        """Weights go in a file of their own, aligned so that runtimes can map it."""
        # Runtimes infer inner shapes themselves; the builder's names for unknown axes mislead them.
        for node in self._graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None
        model = ir.Model(
            self._graph,
            ir_version=self._ir_version,
            producer_name="berth",
            producer_version=__version__,
        )
        ir.save(
            model,
            folder / GRAPH_FILE,
            external_data=WEIGHTS_FILE,
            alignment=_PAGE_BYTES,
            align_threshold=_PAGE_BYTES,
            convert_attributes=True,
        )
