"""Rotary and relative positions in attention. Position ids are `[batch or 1, count]`."""

from functools import cache

import numpy as np
import onnx_ir as ir

from berth.exporter.onnx.builder import Graph, Value
from berth.model.spec import Array, Disentangled, DistanceBias, Rotary


class Positions:
    """Writes position encodings. What depends only on positions is computed once for all layers."""

    def __init__(self, g: Graph) -> None:
        self._g = g
        self._names: dict[int, str] = {}
        self._indices: dict[tuple[int, Value, Value], tuple[Value, Value, Value]] = {}
        self._angles = cache(self._make_angles)

    def distances(self, queries: Value, keys: Value) -> Value:
        """Query position minus key position: `[batch or 1, 1, queries, keys]`."""
        op = self._g.op
        return op.Sub(op.Unsqueeze(queries, [1, 3]), op.Unsqueeze(keys, [1, 2]))

    def rotate(self, x: Value, position_ids: Value, rotary: Rotary) -> Value:
        """Applies RoPE. `x` is `[tokens, heads * head_size]`, and `position_ids` is `[tokens]`."""
        op, (cos, sin) = self._g.op, self._angles(position_ids, rotary)
        half = len(rotary.frequencies)
        x = op.Reshape(x, [0, -1, 2 * half])
        halves = op.Slice(x, [half], [2 * half], [2]), op.Slice(x, [0], [half], [2])
        turned = op.Add(op.Mul(x, cos), op.Mul(op.Concat(*halves, axis=2), sin))
        return op.Flatten(turned, axis=1)

    def bias(self, position: DistanceBias, queries: Value, keys: Value) -> Value:
        op = self._g.op
        by_head = op.Squeeze(self._by_distance(position.bias, queries, keys), [2])
        return self._g.cast(op.Transpose(by_head, perm=[1, 0, 2, 3]))

    def add_disentangled(
        self, scores: Value, q: Value, k: Value, position: Disentangled, queries: Value, keys: Value
    ) -> Value:
        """Adds DeBERTa's relative position terms to `scores`. `k` is transposed.

        A short sequence uses few buckets, and only those are multiplied.
        """
        op = self._g.op
        if (key := (id(position.buckets), queries, keys)) not in self._indices:
            buckets = self._by_distance(position.buckets, queries, keys)
            least, most = (op.Reshape(f(buckets), [1]) for f in (op.ReduceMin, op.ReduceMax))
            indices = op.Expand(op.Sub(buckets, least), op.Shape(scores))
            start, last = (op.Cast(x, to=ir.DataType.INT64) for x in (least, most))
            self._indices[key] = indices, start, op.Add(last, self._g.integers(1))
        indices, start, stop = self._indices[key]
        if position.keys is not None:
            table = op.Slice(self._g.cast(self._stored(position.keys)), start, stop, [1])
            by_bucket = op.MatMul(q, op.Transpose(table, perm=[0, 2, 1]))
            scores = op.Add(scores, op.GatherElements(by_bucket, indices, axis=3))
        if position.queries is not None:
            table = op.Slice(self._g.cast(self._stored(position.queries)), start, stop, [1])
            by_bucket = op.MatMul(table, k)
            scores = op.Add(scores, op.GatherElements(by_bucket, indices, axis=2))
        return scores

    def _make_angles(self, position_ids: Value, rotary: Rotary) -> tuple[Value, Value]:
        op = self._g.op
        at = op.Unsqueeze(op.Cast(position_ids, to=ir.DataType.FLOAT), [1, 2])
        angles = op.Mul(at, self._stored(rotary.frequencies))
        cos, sin = self._g.cast(op.Cos(angles)), self._g.cast(op.Sin(angles))
        return op.Concat(cos, cos, axis=2), op.Concat(op.Neg(sin), sin, axis=2)

    def _by_distance(self, table: Array, queries: Value, keys: Value) -> Value:
        g, middle = self._g, np.shape(table)[-1] // 2
        indices = g.op.Add(self.distances(queries, keys), g.integers(middle))
        return g.op.Gather(self._stored(table), indices, axis=table.ndim - 1)

    def _stored(self, array: Array) -> Value:
        name = self._names.setdefault(id(array), f"position {len(self._names)}")
        return self._g.weight(name, array)
