"""Multi-head self-attention over packed tokens, up to but not including its output layer."""

import math
from dataclasses import replace

from berth.exporter.graph.builder import Affine, Graph, Value
from berth.exporter.graph.packing import Packing


def attend(
    g: Graph, packing: Packing, x: Value, query: Affine, key: Affine, value: Affine
) -> Value:
    """Every token attends to its own row: `[tokens, hidden]` in and out."""
    op = g.op
    q, k, v = (
        packing.split_heads(g.linear(x, layer)) for layer in (_scaled(query, packing), key, value)
    )
    scores = op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2]))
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
    rows = packing.spread(x)
    by_row = op.Concat(op.Shape(rows, end=1), g.integers([-1, hidden]), axis=0)

    def each_head(slices: Value, width: int, weights: Value) -> Value:
        # One reader at a time: a lone row and a batch would take kernels that round differently,
        # and int8 would turn that last bit into a whole step.
        return op.MatMul(op.Reshape(slices, [-1, heads, 1, width]), weights)

    q = g.linear(readers, _scaled(query, packing))
    qk = op.Reshape(each_head(q, size, keys), by_row)  # [batch, picks * heads, hidden]
    scores = op.MatMul(qk, op.Transpose(rows, perm=[0, 2, 1]))
    attention = op.Softmax(op.Add(scores, op.Squeeze(packing.attention_bias, [1])), axis=-1)
    mixed = op.Reshape(each_head(op.MatMul(attention, rows), hidden, values), [-1, hidden])
    return op.Add(mixed, g.weight(f"{value.name}.bias", value.bias))


def _scaled(query: Affine, packing: Packing) -> Affine:
    """Scaling the query's weights now saves scaling the scores on every run."""
    scale = 1 / math.sqrt(packing.head_size)
    return replace(query, weight=query.weight * scale, bias=query.bias * scale)
