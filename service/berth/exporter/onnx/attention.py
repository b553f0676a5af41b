"""Multi-head self-attention over packed tokens, up to but not including its output layer.

Inside, queries, keys and values are padded: `[batch, heads, sequence, head_size]`.
"""

from functools import cache
from typing import NamedTuple

from berth.exporter.onnx.builder import Value
from berth.exporter.onnx.matmuls import Matmuls
from berth.exporter.onnx.packing import Packing, hide_unless
from berth.exporter.onnx.positions import Positions
from berth.model.spec import Attention, Disentangled, DistanceBias, Position

# A block of queries has at most this many scores: 16 MB.
_BLOCK_SCORES = 4 * 1024 * 1024
_MASKED_BLOCK_QUERIES = 128


class _Keys(NamedTuple):
    k: Value
    v: Value
    position_ids: Value
    bias: Value
    """`[batch, 1, 1, sequence]`: it hides what no query sees, such as the padding."""


class SelfAttention:
    def __init__(
        self,
        matmuls: Matmuls,
        packing: Packing,
        positions: Positions,
        token_type_ids: Value | None,
        *,
        in_blocks: bool,
    ) -> None:
        self._g, self._matmuls, self._packing = matmuls.g, matmuls, packing
        self._positions, self._token_type_ids = positions, token_type_ids
        self._in_blocks = in_blocks
        # Layers with the same settings share their bias nodes.
        self._bias, self._key_bias = cache(self._make_bias), cache(self._make_key_bias)

    def of_all(self, q: Value, k: Value, v: Value, attention: Attention) -> Value:
        """Attention from every token. The inputs and the output are `[tokens, width]`."""
        packing, shape = self._packing, (attention.heads, attention.head_size)
        q, keys = packing.split_heads(q, *shape), self._keys(k, v, attention)
        if self._in_blocks:
            return packing.merge_heads(self._mix_in_blocks(q, keys, attention), *shape)
        return packing.merge_heads(self._mix(q, packing.position_ids, keys, attention), *shape)

    def of_few(
        self, q: Value, k: Value, v: Value, attention: Attention, position_ids: Value
    ) -> Value:
        """Attention from the tokens at `position_ids`, `[batch, n]`: `[batch * n, width]`."""
        g, op, heads, size = self._g, self._g.op, attention.heads, attention.head_size
        q = op.Reshape(q, op.Concat(op.Shape(position_ids), g.integers([heads, size]), axis=0))
        q = op.Transpose(q, perm=[0, 2, 1, 3])
        mixed = self._mix(q, position_ids, self._keys(k, v, attention), attention)
        return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [-1, heads * size])

    def _keys(self, k: Value, v: Value, attention: Attention) -> _Keys:
        packing = self._packing
        k, v = (packing.split_heads(x, attention.key_heads, attention.head_size) for x in (k, v))
        return _Keys(k, v, packing.position_ids, self._key_bias(attention.skips_marked))

    def _mix_in_blocks(self, q: Value, keys: _Keys, attention: Attention) -> Value:
        g, packing, window = self._g, self._packing, attention.window
        is_masked = window is not None or attention.causal

        def block(indices: Value) -> Value:
            op, seen = g.op, keys
            if is_masked:  # A block reads only the keys that one of its queries sees.
                start, after = g.integers([0]), 0 if attention.causal else window or 0
                if window is not None:
                    start = op.Max(op.Sub(op.Slice(indices, [0], [1]), g.integers(window)), start)
                stop = op.Add(op.Gather(indices, [-1]), g.integers(after + 1))
                axes = zip(keys, (2, 2, 1, 3), strict=True)
                seen = _Keys(*(op.Slice(x, start, stop, [axis]) for x, axis in axes))
            queries, position_ids = op.Gather(q, indices, axis=2), op.Unsqueeze(indices, [0])
            return self._mix(queries, position_ids, seen, attention)

        most = g.integers(_MASKED_BLOCK_QUERIES)
        if window is None:
            scores_of_a_query = g.op.Mul(g.op.Size(keys.bias), g.integers(attention.heads))
            room = g.op.Max(g.op.Div(g.integers(_BLOCK_SCORES), scores_of_a_query), g.integers(1))
            most = g.op.Min(room, most) if is_masked else room
        stacked = g.in_blocks(packing.length, most, block)
        joined = g.op.Reshape(
            g.op.Transpose(stacked, perm=[1, 2, 0, 3, 4]), [0, 0, -1, attention.head_size]
        )
        return g.op.Slice(joined, [0], g.op.Unsqueeze(packing.length, [0]), [2])

    def _mix(self, q: Value, position_ids: Value, keys: _Keys, attention: Attention) -> Value:
        op, position = self._g.op, attention.position
        k = op.Transpose(keys.k, perm=[0, 1, 3, 2])
        scores = self._by_group(q, k, attention)
        if isinstance(position, Disentangled):
            places = position_ids, keys.position_ids
            scores = self._positions.add_disentangled(scores, q, k, position, *places)
        by_distance = position if isinstance(position, DistanceBias) else None
        bias = self._bias(by_distance, attention.window, attention.causal, position_ids, *keys[2:])
        return self._by_group(op.Softmax(op.Add(scores, bias), axis=-1), keys.v, attention)

    def _by_group(self, x: Value, shared: Value, attention: Attention) -> Value:
        """`x @ shared`. A group's heads are stacked as more rows, so `shared` is not repeated."""
        g, op = self._g, self._g.op
        if attention.key_heads == attention.heads:
            return op.MatMul(x, shared)

        def in_heads(x: Value, heads: int) -> Value:
            shape = op.Concat(g.integers([0, heads, -1]), op.Shape(x, start=3), axis=0)
            return op.Reshape(x, shape)

        return in_heads(op.MatMul(in_heads(x, attention.key_heads), shared), attention.heads)

    def _make_key_bias(self, skips_marked: bool) -> Value:
        g, op, bias = self._g, self._g.op, self._packing.attention_bias
        if not (skips_marked and self._token_type_ids):
            return bias
        is_marked = op.Unsqueeze(op.Equal(self._token_type_ids, g.integers(1)), [1, 2])
        return hide_unless(g, op.Not(is_marked), bias)

    def _make_bias(
        self,
        position: Position | None,
        window: int | None,
        causal: bool,
        position_ids: Value,
        keys: Value,
        bias: Value,
    ) -> Value:
        g, op = self._g, self._g.op
        if isinstance(position, DistanceBias):
            bias = op.Add(bias, self._positions.bias(position, position_ids, keys))
        distances = self._positions.distances(position_ids, keys)
        if window is not None:
            bias = hide_unless(g, op.LessOrEqual(op.Abs(distances), g.integers(window)), bias)
        if causal:
            bias = hide_unless(g, op.GreaterOrEqual(distances, g.integers(0)), bias)
        return bias

    def folded(self, q: Value, x: Value, attention: Attention) -> Value:
        """Attention from so few queries that no token's key or value need be computed.

        q(Kx + b) is (qK)x plus a constant that softmax ignores, and the weighted sum of Vx + b is
        V(weighted sum of x) + b.
        """
        g, op, heads, size = self._g, self._g.op, attention.heads, attention.head_size
        hidden, value = attention.key.weight.shape[1], attention.value
        keys, values = (
            g.cast(g.weight(f"{layer.name}.by_head", layer.weight.reshape(heads, size, hidden)))
            for layer in (attention.key, value)
        )
        rows = op.Unsqueeze(self._packing.spread(x), [1])  # [batch, 1, sequence, hidden]
        by_query = op.Concat(op.Shape(rows, end=1), g.integers([-1, heads, hidden]), axis=0)

        def each_head(slices: Value, width: int, weights: Value) -> Value:
            return op.MatMul(op.Reshape(slices, [-1, heads, 1, width]), weights)

        def transposed(x: Value) -> Value:
            return op.Transpose(x, perm=[0, 1, 3, 2])

        # A kernel's order of summing depends on its operands' shapes, and int8 would turn that last
        # bit into a whole step. So each query is multiplied alone, and the rows stand on the left.
        qk = op.Reshape(each_head(q, size, keys), by_query)
        scores = transposed(op.MatMul(rows, transposed(qk)))  # [batch, picks, heads, sequence]
        weights = op.Softmax(op.Add(scores, self._packing.attention_bias), axis=-1)
        mixed = each_head(op.MatMul(weights, rows), hidden, op.Transpose(values, perm=[0, 2, 1]))
        mixed = op.Reshape(mixed, [-1, heads * size])
        if value.bias is None:
            return mixed
        return op.Add(mixed, self._matmuls.bias(value))
