"""Writes the fp16 graph with ONNX Runtime's fused operators, for its CUDA provider.

ONNX Runtime's optimizer would not fuse this graph, since it looks for padded 3D hidden states.
"""

from collections.abc import Sequence

import numpy as np

from berth.exporter.onnx.builder import HALF, Value
from berth.exporter.onnx.operations import NodeWriter
from berth.model.spec import Attention, Linear, Norm

_WITH_BIAS = {"gelu": "BiasGelu", "gelu_tanh": "FastGelu"}
_SUM, _PROJECTION = "berth.sum", "berth.projection"


class FusedWriter(NodeWriter):
    def linear(
        self, x: Value, layer: Linear, *, gate: Value | None = None, residual: Value | None = None
    ) -> Value:
        if layer.weight.dtype != np.float16 or layer.bias is None or gate:
            return super().linear(x, layer, gate=gate, residual=residual)
        g, y, bias = self._g, self._matmuls.unbiased(x, layer), self._matmuls.bias(layer)
        if layer.activation in _WITH_BIAS and not residual:
            return g.fused(_WITH_BIAS[layer.activation], y, bias)
        total = super().linear(x, layer, residual=residual)
        if residual and not layer.activation:
            total.meta[_SUM] = y, residual, bias
        return total

    def project(self, x: Value, layers: Sequence[Linear]) -> Sequence[Value]:
        parts = super().project(x, layers)
        parts[0].meta[_PROJECTION] = x
        return parts

    def norm(self, x: Value, norm: Norm) -> Value:
        if _SUM not in x.meta or norm.bias is None:
            return super().norm(x, norm)
        y, residual, bias = x.meta[_SUM]
        inputs = y, residual, *self._stored(norm), bias
        return self._g.fused("SkipLayerNormalization", *inputs, epsilon=norm.epsilon)

    def attend(
        self, q: Value, k: Value, v: Value, attention: Attention, picked: bool = False
    ) -> Value:
        # Given a bias, or a long row on a CPU, the operator would hold every score.
        if picked or self._in_blocks or not attention.can_fold:
            return super().attend(q, k, v, attention, picked)
        # Project again without the biases, so that the fused operator adds them.
        g, packing, matmuls, x = self._g, self._packing, self._matmuls, q.meta[_PROJECTION]
        layers = attention.query, attention.key, attention.value
        joined = packing.align_left(matmuls.joined(x, layers))
        q, k, v = g.split(joined, [len(layer.weight) for layer in layers], axis=2)
        inputs = q, k, v, matmuls.joined_bias(layers), packing.lengths
        mixed = g.fused("MultiHeadAttention", *inputs, num_heads=attention.heads, scale=1.0)
        packed = packing.from_left(mixed, attention.heads * attention.head_size)
        packed.dtype = HALF
        return packed
