"""The small pieces that an encoder is made of, in standard ONNX operators."""

import math
from collections.abc import Callable

import onnx_ir as ir

from berth.backends.base import Floats
from berth.exporter.onnx.builder import Affine, Graph, Value

Activation = Callable[[Graph, Value], Value]


def layer_norm(g: Graph, x: Value, norm: Affine, epsilon: float) -> Value:
    scale = g.weight(f"{norm.name}.weight", norm.weight)
    shift = g.weight(f"{norm.name}.bias", norm.bias)
    return g.op.LayerNormalization(x, scale, shift, axis=-1, epsilon=epsilon)


def gelu(g: Graph, x: Value) -> Value:
    op = g.op
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)


def gelu_tanh(g: Graph, x: Value) -> Value:
    op = g.op
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


def relu(g: Graph, x: Value) -> Value:
    return g.op.Relu(x)


def silu(g: Graph, x: Value) -> Value:
    return g.op.Mul(x, g.op.Sigmoid(x))


# By their names in transformers.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": gelu,
    "gelu_python": gelu,
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_accurate": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "relu": relu,
    "silu": silu,
    "swish": silu,
    "tanh": lambda g, x: g.op.Tanh(x),
}
# The least value of each activation that has one near zero.
ACTIVATION_FLOORS: dict[Activation, float] = {
    gelu: -0.171,
    gelu_tanh: -0.171,
    relu: 0.0,
    silu: -0.279,
}


def segment_embedding(g: Graph, name: str, table: Floats, segments: Value | None) -> Value:
    """With no segment ids, every token is in segment 0: one row, which broadcasts."""
    if segments is None:
        return g.weight(f"{name}.first", table[0])
    return g.lookup(name, table, segments)


def axis_range(g: Graph, x: Value, axis: int) -> Value:
    """0, 1, 2... for each index along an axis of `x`."""
    size = g.op.Gather(g.op.Shape(x), g.integers(axis))
    return g.op.Range(g.integers(0), size, g.integers(1))


def positions_from_zero(g: Graph, input_ids: Value) -> Value:
    return g.op.Expand(axis_range(g, input_ids, 1), g.op.Shape(input_ids))


def positions_after_padding(g: Graph, input_ids: Value, pad_id: int) -> Value:
    """RoBERTa's: they count from `pad_id + 1`, and skip pad tokens even inside a text."""
    op = g.op
    counted = op.Cast(op.Not(op.Equal(input_ids, g.integers(pad_id))), to=ir.DataType.INT64)
    return op.Add(op.Mul(op.CumSum(counted, g.integers(1)), counted), g.integers(pad_id))
