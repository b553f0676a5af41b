"""Wraps a graph in nodes that give it Berth's standard inputs and output."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from berth.exporter.converters.onnx_import.inputs import Input
from berth.exporter.converters.onnx_import.matmuls import rewrite_matmuls
from berth.exporter.converters.onnx_import.outputs import Output
from berth.exporter.converters.onnx_import.reading import (
    SAME_VALUES,
    made_by,
    stored,
    stored_matrix,
)
from berth.exporter.onnx.builder import Graph, Value
from berth.exporter.onnx.matmuls import Matmuls
from berth.exporter.onnx.pooling import normalize, pool
from berth.exporter.sources.sentence_modules import SentenceModules
from berth.model.quantize import Quantization
from berth.model.spec import Branches, Linear, Norm, Pool, Step
from berth.repository.manifest import Manifest

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Wiring:
    inputs: Mapping[str, Input]
    output: Output
    pooling: SentenceModules | None = None
    """The pooling to add, for an embedder whose graph gives a vector for each token."""


def adapt(
    model: ir.Model,
    wiring: Wiring,
    manifest: Manifest,
    quantization: Quantization | None,
    calibrating: bool,
) -> Graph:
    """Returns the wrapped graph. `model` is modified, and must not be used again."""
    own_inputs = {value.name: value for value in model.graph.inputs}
    own_outputs = {value.name: value for value in model.graph.outputs}
    own_nodes = list(model.graph)
    g = Graph()
    g.adopt(model)

    standard = {spec.name: g.input(spec) for spec in manifest.inputs}
    for role, tensor in wiring.inputs.items():
        fed = _feed(g, role, standard, wiring, manifest.special_tokens.pad_id)
        own_inputs[tensor.name].replace_all_uses_with(fed)
    parts = [own_outputs[name] for name in wiring.output.names]
    if wiring.output.before_sigmoid:
        parts = [before_sigmoid(part) or part for part in parts]
    g.output(manifest.outputs[0], _result(g, parts, standard, wiring))

    if quantization or calibrating:  # In fp32, runtimes fuse the exporter's own patterns best.
        rewrite_matmuls(Matmuls(g, calibrating=calibrating), own_nodes, manifest, quantization)
    return g


def before_sigmoid(value: Value | None) -> Value | None:
    """Returns the input of the sigmoid that produced `value`, or None if no sigmoid did."""
    while node := made_by(value, *SAME_VALUES):
        value = node.inputs[0]
    node = made_by(value, "Sigmoid")
    return node.inputs[0] if node else None


def _feed(g: Graph, role: str, standard: Mapping[str, Value], wiring: Wiring, pad: int) -> Value:
    op, mask, tensor = g.op, standard["attention_mask"], wiring.inputs[role]
    if role == "valid_length":
        value = g.along("ReduceSum", op.Cast(mask, to=_FLOAT), 1, keepdims=len(tensor.sizes) - 1)
        return op.Cast(value, to=tensor.dtype)
    value = standard[role]
    if role == "input_ids" and not {"attention_mask", "valid_length"} & wiring.inputs.keys():
        # Such a graph finds the padding by its id, if at all.
        value = op.Where(op.Cast(mask, to=ir.DataType.BOOL), value, g.integers(pad))
    if len(tensor.sizes) == 3:
        value = g.along("Unsqueeze", value, 2)
    return value if tensor.dtype == value.dtype else op.Cast(value, to=tensor.dtype)


def _result(g: Graph, parts: list[Value], standard: Mapping[str, Value], wiring: Wiring) -> Value:
    op, output = g.op, wiring.output
    ids, positions = standard["input_ids"], standard.get("mask_positions")

    def shaped(x: Value, like: Value, axes: int = 2) -> Value:
        leading = op.Slice(op.Shape(like), g.integers([0]), g.integers([axes]))
        shape = op.Concat(leading, g.integers([output.width // len(parts)]), axis=0)
        return op.Reshape(op.Cast(x, to=_FLOAT), shape)

    if positions is None:
        axes = 1 if output.per == "batch" else 2
        x = op.Concat(*(shaped(part, ids, axes) for part in parts), axis=axes)
    elif output.per == "masks":
        x = shaped(parts[0], positions)
    elif decoder := _decoder(parts[0]):
        # Logits for every token would cost more than the encoder, and fill the memory.
        decoder.replace_input_with(0, _at(g, decoder.inputs[0], ids, positions))
        x = shaped(parts[0], positions)
    else:
        x = _at(g, parts[0], ids, positions)
    if output.probabilities:
        x = op.Log(op.Max(x, g.weight("least probability", np.array(np.finfo(np.float32).tiny))))
    if wiring.pooling:
        x = pool(g, x, standard["attention_mask"], Pool(tuple(wiring.pooling.modes)))
        x = _steps(g, x, wiring.pooling.steps)
    return x


def _steps(g: Graph, x: Value, steps: Iterable[Step]) -> Value:
    """sentence-transformers' modules after pooling."""
    for step in steps:
        match step:
            case Linear():
                x = Matmuls(g).linear(x, step)
            case Norm():
                x = _layer_norm(g, x, step)
            case Branches():
                x = g.op.Concat(*(_steps(g, x, head.steps) for head in step.heads), axis=1)
            case _:
                x = normalize(g, x)
    return x


def _layer_norm(g: Graph, x: Value, norm: Norm) -> Value:
    """Writes LayerNorm as basic operators, since the opset may be older than LayerNormalization."""
    op, centred = g.op, g.op.Sub(x, g.along("ReduceMean", x, 1))
    spread = op.Sqrt(op.Add(g.along("ReduceMean", op.Mul(centred, centred), 1), norm.epsilon))
    x = op.Mul(op.Div(centred, spread), g.weight(f"{norm.name}.weight", norm.weight))
    return x if norm.bias is None else op.Add(x, g.weight(f"{norm.name}.bias", norm.bias))


def _decoder(logits: Value | None) -> ir.Node | None:
    """The last matmul with a weight, if no more than a bias follows it."""
    if node := made_by(logits, "Identity"):
        return _decoder(node.inputs[0])
    if node := made_by(logits, "Add"):
        others = [value for value in node.inputs if stored(value, 1) is None]
        return _decoder(others[0]) if len(others) == 1 else None
    node = made_by(logits, "MatMul")
    return node if node and stored_matrix(node.inputs[1]) else None


def _at(g: Graph, x: Value | None, ids: Value, positions: Value) -> Value:
    """Gathers the vectors at `positions` from per-token vectors, as `[batch, masks, width]`."""
    op = g.op
    width = op.Gather(op.Shape(x), g.integers([-1]))
    tokens = op.Reshape(x, op.Concat(g.integers([-1]), width, axis=0))
    starts = op.Mul(g.axis_range(ids, 0), g.size(ids, 1))
    return op.Gather(tokens, op.Add(positions, g.along("Unsqueeze", starts, 1)))
