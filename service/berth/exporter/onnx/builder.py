"""A graph under construction."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from onnx_ir.passes import common
from onnxscript import GraphBuilder

from berth import __version__
from berth.model.spec import Array
from berth.repository.layout import GRAPH_FILE, WEIGHTS_FILE
from berth.repository.manifest import TensorSpec

# The first opset with LayerNormalization: old enough for every Triton and TensorRT in use.
OPSET = 17
_LEAST_IR_VERSION = 8
_PAGE_BYTES = 4096

Value = ir.Value
FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
ORT_DOMAIN = "com.microsoft"

_DATA_TYPES = {"int64": ir.DataType.INT64, "float32": ir.DataType.FLOAT}


class _Operators(Protocol):
    def __getattr__(self, op_type: str) -> Callable[..., Value]: ...


class Graph:
    """`op.Add(x, y)` appends a node. Python numbers and lists become constants."""

    def __init__(self, state_type: ir.DataType = FLOAT) -> None:
        self.state_type = state_type
        """The data type of the hidden states between an encoder's layers."""
        self._continue(ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="berth"))
        # Keep a reference to each array, so that no other array can reuse its address.
        self._stored: dict[tuple[int, int], tuple[str, Array]] = {}
        self._offsets: dict[str, int] = {}

    def adopt(self, model: ir.Model) -> None:
        """Start from another graph's nodes and weights, in its opset, with no inputs or outputs."""
        model.graph.inputs.clear()
        model.graph.outputs.clear()
        values = ir.convenience.create_value_mapping(model.graph)
        ir.convenience.rename_values(list(values.values()), [f"own {name}" for name in values])
        self._continue(model.graph)

    def _continue(self, graph: ir.Graph) -> None:
        self._graph, self._builder = graph, GraphBuilder(graph)
        self.op: _Operators = self._builder.op

    def input(self, spec: TensorSpec) -> Value:
        return self._builder.input(spec.name, _DATA_TYPES[spec.dtype], spec.shape)

    def output(self, spec: TensorSpec, value: Value) -> None:
        value.dtype, value.shape = _DATA_TYPES[spec.dtype], ir.Shape(spec.shape)
        self._builder.add_output(value, spec.name)

    def weight(self, name: str, array: Array) -> Value:
        """Adds a weight. Reusing a name returns the same tensor, which is how weights are tied."""
        name = f"{name} {array.dtype}"
        if array.flags.c_contiguous:
            self._stored[_memory(array)] = name, array
        if name in self._graph.initializers:
            return self._graph.initializers[name]
        return self._builder.initializer(ir.tensor(np.asarray(array, order="C"), name=name))

    def cast(self, x: Value, to: ir.DataType | None = None) -> Value:
        """Casts `x`, by default to `state_type`. A runtime casts a weight only once, at load."""
        to = to or self.state_type
        return x if to == self.state_type == FLOAT or x.dtype == to else self.op.Cast(x, to=to)

    def fused(self, op_type: str, *inputs: Value | None, **attributes: float) -> Value:
        """Adds one of ONNX Runtime's own fused operators, whose result has `state_type`."""
        self._graph.opset_imports[ORT_DOMAIN] = 1
        y: Value = getattr(self.op, op_type)(*inputs, _domain=ORT_DOMAIN, _version=1, **attributes)
        y.dtype = self.state_type
        return y

    def integers(self, values: int | Sequence[int]) -> Value:
        return self.weight(str(values), np.array(values, np.int64))

    def along(self, op_type: str, x: Value, axis: int, **attributes: int) -> Value:
        """Adds an operator along `axis`, whether the opset makes `axes` an attribute or input."""
        operator: Callable[..., Value] = getattr(self.op, op_type)
        if "axes" in onnx.defs.get_schema(op_type, self._graph.opset_imports[""]).attributes:
            return operator(x, axes=[axis], **attributes)
        return operator(x, self.integers([axis]), **attributes)

    def split(self, x: Value, sizes: Sequence[int], axis: int) -> Sequence[Value]:
        split: Callable[..., Any] = self.op.Split
        return list(split(x, self.integers(sizes), axis=axis, _outputs=len(sizes)))

    def size(self, x: Value, axis: int) -> Value:
        return self.op.Gather(self.op.Shape(x), self.integers(axis))

    def axis_range(self, x: Value, axis: int) -> Value:
        """0, 1, 2... for each index along an axis of `x`."""
        return self.op.Range(self.integers(0), self.size(x, axis), self.integers(1))

    def in_blocks(self, count: Value, most: Value, block: Callable[[Value], Value]) -> Value:
        """Adds a loop over the indices below `count`, at most `most` at a time.

        Returns the stacked results of `block`. All blocks have the same size, so the last one may
        be padded with repeats of the last index.
        """
        op, one = self.op, self.integers(1)
        last = op.Sub(count, one)
        blocks = op.Add(op.Div(last, most), one)
        size = op.Add(op.Div(last, blocks), one)
        first_indices = op.Range(self.integers(0), size, one)

        name = f"loop_{self._graph.num_nodes()}"
        turn = ir.val(f"{name}_turn", ir.DataType.INT64, [])
        going = ir.val(f"{name}_going", ir.DataType.BOOL, [])
        body = ir.Graph([turn, going], [], nodes=[], opset_imports={"": OPSET}, name=name)
        inner = GraphBuilder(body, parent=self._builder)
        inner.push_module(name)
        self.op = inner.op
        result = block(self.op.Min(self.op.Add(first_indices, self.op.Mul(turn, size)), last))
        result.dtype = self.state_type
        body.outputs.extend([self.op.Identity(going), result])
        self.op = op
        return op.Loop(blocks, self.weight("true", np.array(True)), body=body)

    def save(self, folder: Path) -> None:
        """Saves the graph, with its weights in a separate file. Large weights are page-aligned."""
        # Runtimes infer inner shapes themselves; the builder's names for unknown axes mislead them.
        for node in self._graph.all_nodes():
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None
        # Use the lowest IR version possible, since a runtime refuses one that is newer than it
        # knows.
        opsets = [onnx.helper.make_opsetid(*opset) for opset in self._graph.opset_imports.items()]
        needed = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
        model = ir.Model(
            self._graph,
            ir_version=max(needed, _LEAST_IR_VERSION),
            producer_name="berth",
            producer_version=__version__,
        )
        ir.passes.Sequential(
            common.TopologicalSortPass(), common.RemoveUnusedNodesPass(), common.NameFixPass()
        )(model)
        ir.save(
            model,
            folder / GRAPH_FILE,
            external_data=WEIGHTS_FILE,
            alignment=_PAGE_BYTES,
            align_threshold=_PAGE_BYTES,
            convert_attributes=True,
        )
        saved = onnx.load(folder / GRAPH_FILE, load_external_data=False).graph.initializer
        external = filter(uses_external_data, saved)
        self._offsets = {tensor.name: ExternalDataInfo(tensor).offset or 0 for tensor in external}

    def offset_of(self, array: Array) -> int | None:
        """Where `save` put the array's bytes in the file of weights, if it did."""
        name, _ = self._stored.get(_memory(array), ("", None))
        return self._offsets.get(name)


def _memory(array: Array) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes
