"""Activations, in the forms that runtimes know how to fuse."""

import math
from collections.abc import Callable

from berth.exporter.onnx.builder import Graph, Value
from berth.model.spec import Activation


def gelu(g: Graph, x: Value) -> Value:
    op = g.op
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)


def gelu_tanh(g: Graph, x: Value) -> Value:
    op = g.op
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


ACTIVATIONS: dict[Activation, Callable[[Graph, Value], Value]] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": lambda g, x: g.op.Relu(x),
    "silu": lambda g, x: g.op.Mul(x, g.op.Sigmoid(x)),
    "tanh": lambda g, x: g.op.Tanh(x),
}
