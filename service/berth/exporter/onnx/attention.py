"""Multi-head self-attention over packed tokens, up to but not including its output layer."""

import math
from dataclasses import replace

from berth.exporter.onnx.builder import Affine, Graph, Value
from berth.exporter.onnx.packing import Packing


def attend(
    g: Graph, packing: Packing, x: Value, query: Affine, key: Affine, value: Affine
) -> Value:
    """Every token attends to its own row: `[tokens, hidden]` in and out."""
    op = g.op
    q, k, v = (
        packing.split_heads(g.linear(x, layer)) for layer in (_scaled(query, packing), key, value)
    )
    scores = op.MatMul(q, _transposed(g, k))
    attention = op.Softmax(op.Add(scores, packing.attention_bias), axis=-1)
    return packing.merge_heads(op.MatMul(attention, v))


def attend_from(
    g: Graph, packing: Packing, readers: Value, x: Value, query: Affine, key: Affine, value: Affine
) -> Value:
    """Only `readers`, `[batch * picks, hidden]`, attend; the result has their shape.

    With so few queries, no token's key or value need be computed: q(Kx + b) is (qK)x plus a
    constant that softmax ignores, and the weighted sum of Vx + b is V(weighted sum of x) + b.
    """
    op, heads, size = g.op, packing.heads, packing.head_size
    hidden = heads * size
    keys = g.weight(f"{key.name}.by_head", key.weight.reshape(heads, size, hidden))
    values = g.weight(f"{value.name}.by_head", value.weight.reshape(heads, size, hidden).mT)
    rows = op.Unsqueeze(packing.spread(x), [1])  # [batch, 1, sequence, hidden]
    by_reader = op.Concat(op.Shape(rows, end=1), g.integers([-1, heads, hidden]), axis=0)

    def each_head(slices: Value, width: int, weights: Value) -> Value:
        return op.MatMul(op.Reshape(slices, [-1, heads, 1, width]), weights)

    # A kernel's order of summing depends on its operands' shapes, and int8 would turn that last
    # bit into a whole step. So each reader is multiplied alone, and the rows stand on the left.
    qk = op.Reshape(each_head(g.linear(readers, _scaled(query, packing)), size, keys), by_reader)
    scores = _transposed(g, op.MatMul(rows, _transposed(g, qk)))  # [batch, picks, heads, sequence]
    attention = op.Softmax(op.Add(scores, packing.attention_bias), axis=-1)
    mixed = op.Reshape(each_head(op.MatMul(attention, rows), hidden, values), [-1, hidden])
    return op.Add(mixed, g.weight(f"{value.name}.bias", value.bias))


def _scaled(query: Affine, packing: Packing) -> Affine:
    """Scaling the query's weights now saves scaling the scores on every run."""
    scale = 1 / math.sqrt(packing.head_size)
    return replace(query, weight=query.weight * scale, bias=query.bias * scale)


def _transposed(g: Graph, x: Value) -> Value:
    return g.op.Transpose(x, perm=[0, 1, 3, 2])
