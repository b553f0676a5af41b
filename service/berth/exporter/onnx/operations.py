"""Implements an encoder's `Operations` as ONNX nodes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce

import onnx_ir as ir

from berth.exporter.onnx import lstm, pooling
from berth.exporter.onnx.attention import SelfAttention
from berth.exporter.onnx.builder import FLOAT, HALF, Value
from berth.exporter.onnx.matmuls import Matmuls
from berth.exporter.onnx.packing import Packing
from berth.exporter.onnx.positions import Positions
from berth.model.spec import Attention, Embeddings, Head, Linear, Lstm, Norm, Pool, Rotary, Splade

_BLOCK_TOKENS = 1024


class NodeWriter:
    def __init__(
        self,
        matmuls: Matmuls,
        inputs: Mapping[str, Value],
        packing: Packing,
        head: Head,
        *,
        in_blocks: bool,
    ) -> None:
        """`in_blocks` keeps the memory of a long row in proportion to its length."""
        self._g, self._matmuls, self._inputs, self._packing = matmuls.g, matmuls, inputs, packing
        self._head, self._positions = head, Positions(self._g)
        self._attention = SelfAttention(
            matmuls, packing, self._positions, inputs.get("token_type_ids"), in_blocks=in_blocks
        )
        # Calibration cannot see into a loop.
        self._in_blocks = in_blocks and not matmuls.calibrating

    def embed(self, embeddings: Embeddings) -> Value:
        g, gather, lookup = self._g, self._packing.gather, self._matmuls.lookup
        ids, segments = self._inputs["input_ids"], self._inputs.get("token_type_ids")
        terms = [lookup(embeddings.words, gather(ids))]
        if embeddings.segments:  # With no ids given, one row of segment 0 broadcasts.
            terms.append(
                lookup(embeddings.segments, gather(segments) if segments else g.integers([0]))
            )
        if embeddings.positions:
            terms.append(lookup(embeddings.positions, self._table_positions(embeddings.pad_id)))
        return g.cast(reduce(g.op.Add, terms))

    def linear(
        self, x: Value, layer: Linear, *, gate: Value | None = None, residual: Value | None = None
    ) -> Value:
        y = self._matmuls.linear(x, layer)
        y = self._g.cast(y) if gate or residual else y
        y = self._g.op.Mul(y, gate) if gate else y
        return self._g.op.Add(y, residual) if residual else y

    def project(self, x: Value, layers: Sequence[Linear]) -> Sequence[Value]:
        g, matmuls = self._g, self._matmuls
        if g.state_type != HALF:  # Joining the matmuls is no faster on a CPU.
            return [matmuls.linear(x, layer) for layer in layers]
        joined, bias = matmuls.joined(x, layers), matmuls.joined_bias(layers)
        sizes = [len(layer.weight) for layer in layers]
        return g.split(g.op.Add(joined, bias) if bias else joined, sizes, axis=1)

    def norm(self, x: Value, norm: Norm) -> Value:
        g, op = self._g, self._g.op
        if not norm.rms:
            stored = self._stored(norm)
            return op.LayerNormalization(g.cast(x), *stored, axis=-1, epsilon=norm.epsilon)
        # In fp32, since the squares overflow fp16.
        heads = op.Reshape(g.cast(x, FLOAT), [0, -1, len(norm.weight)])
        root = op.Sqrt(op.Add(g.along("ReduceMean", op.Pow(heads, 2.0), -1), norm.epsilon))
        scaled = op.Mul(op.Div(heads, root), g.weight(f"{norm.name}.weight", norm.weight))
        return g.cast(op.Flatten(scaled, axis=1))

    def _stored(self, norm: Norm) -> list[Value]:
        g, parts = self._g, {"weight": norm.weight, "bias": norm.bias}
        return [g.cast(g.weight(f"{norm.name}.{n}", a)) for n, a in parts.items() if a is not None]

    def add(self, x: Value, residual: Value) -> Value:
        return self._g.op.Add(x, residual)

    def concat(self, parts: Sequence[Value]) -> Value:
        return self._g.op.Concat(*(self._g.cast(part, FLOAT) for part in parts), axis=1)

    def rotate(self, x: Value, rotary: Rotary, picked: bool = False) -> Value:
        position_ids = self._flat_picks if picked else self._packing.token_positions
        return self._positions.rotate(x, position_ids, rotary)

    def attend(
        self, q: Value, k: Value, v: Value, attention: Attention, picked: bool = False
    ) -> Value:
        if picked:
            return self._attention.of_few(q, k, v, attention, self._picks)
        return self._attention.of_all(q, k, v, attention)

    def attend_folded(self, q: Value, x: Value, attention: Attention) -> Value:
        return self._attention.folded(q, x, attention)

    def pick(self, x: Value) -> Value:
        return self._packing.pick(x, self._picks)

    def lstm(self, x: Value, step: Lstm) -> Value:
        marks = self._g.op.GatherElements(self._inputs["token_type_ids"], self._picks, axis=1)
        return lstm.over_marked(self._g, self._g.cast(x, FLOAT), marks, step)

    def pool(self, x: Value, pool: Pool) -> Value:
        states = self._g.cast(self._packing.spread(x), FLOAT)
        marks = self._inputs.get("token_type_ids") if pool.skips_marked else None
        return pooling.pool(self._g, states, self._inputs["attention_mask"], pool, marks)

    def splade(self, x: Value, step: Splade) -> Value:
        g, op = self._g, self._g.op
        real = op.Unsqueeze(op.Cast(self._inputs["attention_mask"], to=FLOAT), [2])

        def saturated(y: Value) -> Value:
            return reduce(lambda y, _: op.Log(op.Add(y, 1.0)), range(step.logs), y)

        def pooled(terms: slice) -> Value:
            y = op.Relu(g.cast(self._matmuls.linear(x, step.decoder, terms), FLOAT))
            # No weight is below 0, so zeros on the padding suit both modes.
            rows = op.Mul(self._packing.spread(saturated(y) if step.mode == "sum" else y), real)
            return g.along(f"Reduce{step.mode.title()}", rows, 1, keepdims=0)

        # OpenVINO keeps a block's whole buffer until its result is concatenated. So the blocks
        # are joined one by one, and the no-op Relu stops OpenVINO from merging the Concats again.
        whole = reduce(lambda a, b: op.Relu(op.Concat(a, b, axis=1)), map(pooled, step.blocks))
        return whole if step.mode == "sum" else saturated(whole)

    def normalize(self, x: Value) -> Value:
        return pooling.normalize(self._g, self._g.cast(x, FLOAT))

    def neighbours(self, x: Value, size: int) -> Value:
        g, op, packing, side = self._g, self._g.op, self._packing, size // 2
        real = op.Unsqueeze(op.Cast(self._inputs["attention_mask"], to=g.state_type), [2])
        rows = op.Pad(op.Mul(packing.spread(x), real), [0, side, 0, 0, side, 0])
        around = op.Add(op.Transpose(packing.position_ids), g.integers(list(range(size))))
        windows = op.Flatten(op.Gather(rows, around, axis=1), axis=2)
        return op.Gather(windows, packing.gather(packing.flat_indices), axis=0)

    def per_token(self, x: Value, block: Callable[[Value], Value]) -> Value:
        if not self._in_blocks:
            return block(x)
        g, count = self._g, self._g.size(x, 0)
        stacked = g.in_blocks(
            count, g.integers(_BLOCK_TOKENS), lambda at: block(g.op.Gather(x, at))
        )
        return g.op.Slice(g.op.Flatten(stacked, axis=2), [0], g.op.Unsqueeze(count, [0]))

    @cached_property
    def _picks(self) -> Value:
        """`[batch, picks]`: the positions that the head reads."""
        g, op, head, inputs = self._g, self._g.op, self._head, self._inputs
        if head.picks != "last":
            is_first = head.picks == "first"
            return self._packing.first_positions if is_first else inputs["mask_positions"]
        candidates = op.Mul(inputs["attention_mask"], self._packing.position_ids)
        if head.pad_id is not None:
            is_pad = op.Equal(inputs["input_ids"], g.integers(head.pad_id))
            candidates = op.Where(is_pad, g.integers(0), candidates)
        return g.along("ReduceMax", candidates, 1)

    @cached_property
    def _flat_picks(self) -> Value:
        return self._g.op.Reshape(self._picks, [-1])

    def _table_positions(self, pad_id: int | None) -> Value:
        g, op, ids = self._g, self._g.op, self._inputs["input_ids"]
        if pad_id is None:
            return self._packing.token_positions
        counted = op.Cast(op.Not(op.Equal(ids, g.integers(pad_id))), to=ir.DataType.INT64)
        positions = op.Add(op.Mul(op.CumSum(counted, g.integers(1)), counted), g.integers(pad_id))
        return self._packing.gather(positions)
