"""Linear layers and embedding tables as nodes, in the precision of their weights."""

from collections.abc import Sequence

import numpy as np

from berth.exporter.onnx.activations import ACTIVATIONS
from berth.exporter.onnx.builder import FLOAT, HALF, Graph, Value
from berth.model.quantize import SMALLEST_RANGE
from berth.model.spec import BFLOAT16, Int8, Linear, Table
from berth.repository.manifest import TensorSpec

_SYMMETRIC_ZERO = 128
# An activation's output is barely ever negative, so a low zero point gives finer steps.
_ONE_SIDED_ZERO = 32


class Matmuls:
    def __init__(self, g: Graph, *, calibrating: bool = False) -> None:
        """If `calibrating`, the graph also outputs `[low, high, mean]` of each layer's input."""
        self.g, self.calibrating = g, calibrating
        self._watched: set[str] = set()
        # Layers that read the same input convert it once.
        self._quantized: dict[Value, tuple[Value, Value, Value]] = {}

    def lookup(self, table: Table, ids: Value) -> Value:
        rows = self.g.op.Gather(self.g.weight(f"{table.name}.weight", table.weight), ids)
        return rows if table.weight.dtype == np.float32 else self.g.op.Cast(rows, to=FLOAT)

    def linear(self, x: Value, layer: Linear, part: slice | None = None) -> Value:
        """Applies a linear layer to `x`, `[rows, in]`. `part` selects some of the outputs."""
        g, op = self.g, self.g.op
        if self.calibrating:
            self._watch(x, layer)
        if layer.weight.dtype in (np.float32, BFLOAT16):
            bias = [] if layer.bias is None else [g.weight(f"{layer.name}.bias", layer.bias)]
            stored = (self._cut(value, part) for value in (self.weight(layer), *bias))
            y = op.Gemm(g.cast(x, FLOAT), *stored, transB=1)
        else:
            int8 = layer.int8
            y = self._in_int8(x, layer, int8, part) if int8 else self.unbiased(x, layer, part)
            y = y if layer.bias is None else op.Add(y, self._cut(self.bias(layer), part))
        return ACTIVATIONS[layer.activation](g, y) if layer.activation else y

    def unbiased(self, x: Value, layer: Linear, part: slice | None = None) -> Value:
        """Applies an fp16 layer without its bias."""
        g = self.g
        y = g.op.Gemm(g.cast(x, HALF), self._cut(self.weight(layer), part), transB=1)
        return y if g.state_type == HALF else g.op.Cast(y, to=FLOAT)

    def joined(self, x: Value, layers: Sequence[Linear]) -> Value:
        """`unbiased` for several layers, side by side. A runtime joins the weights as it loads."""
        g, op = self.g, self.g.op
        weight = op.Concat(*(g.cast(self.weight(layer)) for layer in layers), axis=0)
        return op.Gemm(x, weight, transB=1)

    def joined_bias(self, layers: Sequence[Linear]) -> Value | None:
        if all(layer.bias is None for layer in layers):
            return None
        return self.g.op.Concat(*map(self.bias, layers), axis=0)

    def weight(self, layer: Linear) -> Value:
        """The layer's weight. Few runtimes multiply bf16, so it is cast to fp32, once, at load."""
        stored = self.g.weight(f"{layer.name}.weight", layer.weight)
        return self.g.op.Cast(stored, to=FLOAT) if layer.weight.dtype == BFLOAT16 else stored

    def bias(self, layer: Linear) -> Value:
        bias = np.zeros(len(layer.weight), np.float32) if layer.bias is None else layer.bias
        return self.g.cast(self.g.weight(f"{layer.name}.bias", bias))

    def _cut(self, weight: Value, part: slice | None, axis: int = 0) -> Value:
        """Slices a weight in the graph, so a tied weight is stored once. Runtimes slice at load."""
        if part is None:
            return weight
        return self.g.op.Slice(
            weight, *(self.g.integers([n]) for n in (part.start, part.stop, axis))
        )

    def _in_int8(self, x: Value, layer: Linear, int8: Int8, part: slice | None) -> Value:
        g, op = self.g, self.g.op
        if x not in self._quantized:
            self._quantized[x] = self._quantize(x, layer, int8)
        steps, token_scales, zero = self._quantized[x]
        weight = self._cut(g.weight(f"{layer.name}.weight.T", layer.weight.T), part, axis=1)
        y = op.Cast(op.MatMulInteger(steps, weight, zero), to=FLOAT)
        y = op.Mul(y, self._cut(g.weight(f"{layer.name}.scales", int8.scales), part))
        # Two Muls: ONNX Runtime fuses one Mul by both scales into an op that misplaces the bias.
        return op.Mul(y, token_scales)

    def _quantize(self, x: Value, layer: Linear, int8: Int8) -> tuple[Value, Value, Value]:
        """Quantizes `x` with a scale for each token, so that results do not depend on the batch."""
        g, op, floor = self.g, self.g.op, layer.input_floor
        if int8.centre is not None:
            x = op.Sub(x, g.weight(f"{layer.name}.centre", int8.centre))
        if int8.damping is not None:
            x = op.Mul(x, g.weight(f"{layer.name}.damping", int8.damping))
        zero = _SYMMETRIC_ZERO if floor is None else _ONE_SIDED_ZERO
        least_scale = max(SMALLEST_RANGE, -(floor or 0) / zero)
        peaks = g.along("ReduceMax", op.Abs(x) if floor is None else x, 1)
        scales = op.Max(op.Mul(peaks, 1 / (255 - zero)), least_scale)
        zero_point = g.weight(f"zero point {zero}", np.array(zero, np.uint8))
        # QuantizeLinear could divide by itself, but OpenVINO gets scales that vary per run wrong.
        return op.QuantizeLinear(op.Div(x, scales), 1.0, zero_point), scales, zero_point

    def _watch(self, x: Value, layer: Linear) -> None:
        # Layers that share a weight share its smoothing, which the first one's input decides.
        if layer.name not in self._watched:
            self._watched.add(layer.name)
            g, shape = self.g, [3, layer.weight.shape[1]]
            parts = (g.along(f"Reduce{what}", x, 0) for what in ("Min", "Max", "Mean"))
            spec = TensorSpec(name=layer.name, dtype="float32", shape=shape)
            g.output(spec, g.op.Concat(*parts, axis=0))
