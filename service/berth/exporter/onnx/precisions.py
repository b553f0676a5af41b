"""Graphs whose products run in less than fp32.

LayerNorm, softmax, activations, residual sums and the small heads always stay in fp32.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from berth.backends.base import Floats
from berth.exporter.onnx.builder import Affine, Graph, Role, Value
from berth.repository.manifest import TensorSpec

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

# Without VNNI, x86 adds two products in 16 bits and saturates: 2 * 255 * 64 just fits.
_WEIGHT_STEPS = 64
_SYMMETRIC_ZERO = 128
# An activation's output is hardly ever negative, so its zero lies low, for finer steps.
_ONE_SIDED_ZERO = 32
_SMALLEST_RANGE = 1e-6


@dataclass(frozen=True)
class Channels:
    """What each channel of a layer's input held during calibration."""

    low: Floats
    high: Floats
    mean: Floats

    @classmethod
    def of(cls, tokens: Floats) -> Self:
        return cls(tokens.min(axis=0), tokens.max(axis=0), tokens.mean(axis=0))

    @classmethod
    def merged(cls, runs: Sequence[Self]) -> Self:
        low, high, mean = np.array([(run.low, run.high, run.mean) for run in runs]).swapaxes(0, 1)
        return cls(low.min(axis=0), high.max(axis=0), mean.mean(axis=0))


class _HalfTables(Graph):
    def lookup(self, name: str, table: Floats, ids: Value) -> Value:
        rows = self.op.Gather(self.weight(f"{name}.weight", table.astype(np.float16)), ids)
        return self.op.Cast(rows, to=_FLOAT)


class HalfGraph(_HalfTables):
    def __init__(self, roles: Collection[Role]) -> None:
        super().__init__()
        self._roles = roles
        self._halved: dict[Value, Value] = {}

    def linear(self, x: Value, layer: Affine) -> Value:
        if layer.role not in self._roles:
            return super().linear(x, layer)
        if x not in self._halved:
            self._halved[x] = self.op.Cast(x, to=_HALF)
        weight = self.weight(f"{layer.name}.weight", layer.weight.astype(np.float16))
        product = self.op.Cast(self.op.Gemm(self._halved[x], weight, transB=1), to=_FLOAT)
        return self.op.Add(product, self.weight(f"{layer.name}.bias", layer.bias))


class Int8Graph(_HalfTables):
    """A scale per token for activations, so that no token depends on its batch neighbours."""

    def __init__(self, roles: Collection[Role], seen: Mapping[str, Channels] | None = None) -> None:
        """Inputs are smoothed if calibration has `seen` each layer's."""
        super().__init__()
        self._roles, self._seen = roles, seen
        self._quantized: dict[Value, tuple[Value, Value, Value]] = {}

    def linear(self, x: Value, layer: Affine) -> Value:
        if layer.role not in self._roles:
            return super().linear(x, layer)
        op, name = self.op, layer.name
        smoothing = None if self._seen is None else _Smoothing(self._seen[name], layer)
        if x not in self._quantized:
            smooth = smoothing.apply(self, x) if smoothing else x
            self._quantized[x] = self._quantize(smooth, layer.input_floor)
        steps, token_scales, zero = self._quantized[x]

        weight = layer.weight / smoothing.damping if smoothing else layer.weight
        scales = np.maximum(np.abs(weight).max(axis=1), _SMALLEST_RANGE) / _WEIGHT_STEPS
        integers = np.rint(weight.T / scales).astype(np.int8)
        bias = smoothing.bias_for(integers * scales) if smoothing else layer.bias
        product = op.MatMulInteger(steps, self.weight(f"{name}.weight.T", integers), zero)
        product = op.Mul(op.Cast(product, to=_FLOAT), self.weight(f"{name}.scales", scales))
        # Two Muls: ONNX Runtime fuses one Mul by both scales into an op that misplaces the bias.
        return op.Add(op.Mul(product, token_scales), self.weight(f"{name}.bias", bias))

    def _quantize(self, x: Value, floor: float | None) -> tuple[Value, Value, Value]:
        op = self.op
        zero = _SYMMETRIC_ZERO if floor is None else _ONE_SIDED_ZERO
        least_scale = max(_SMALLEST_RANGE, -(floor or 0) / zero)
        peaks = self.along("ReduceMax", op.Abs(x) if floor is None else x, 1)
        scales = op.Max(op.Mul(peaks, 1 / (255 - zero)), least_scale)
        zero_point = self.weight(f"zero point {zero}", np.array(zero, np.uint8))
        # QuantizeLinear could divide by itself, but OpenVINO gets scales that vary per run wrong.
        return op.QuantizeLinear(op.Div(x, scales), 1.0, zero_point), scales, zero_point


class _Smoothing:
    """Evens out a layer's input channels, so that a few outliers do not take all the steps."""

    def __init__(self, seen: Channels, layer: Affine) -> None:
        self._layer = layer
        self._mean = seen.mean
        # Centring a one-sided input would lose the floor that makes its steps finer.
        self._centre = self._mean if layer.input_floor is None else np.zeros_like(self._mean)
        peaks = np.maximum(seen.high - self._centre, self._centre - seen.low)
        typical = max(float(np.median(peaks)), _SMALLEST_RANGE)
        # Half of a channel's excess, in logarithms, moves from the input to the weights.
        self.damping = np.sqrt(typical / np.maximum(peaks, typical))

    def apply(self, g: Graph, x: Value) -> Value:
        if self._centre.any():
            x = g.op.Sub(x, g.weight(f"{self._layer.name}.centre", self._centre))
        return g.op.Mul(x, g.weight(f"{self._layer.name}.damping", self.damping))

    def bias_for(self, rounded: Floats) -> Floats:
        """The bias with which the `[in, out]` weights are exact for the mean input."""
        exact = self._layer.weight @ self._mean + self._layer.bias
        bias: Floats = exact - ((self._mean - self._centre) * self.damping) @ rounded
        return bias


class CalibrationGraph(Graph):
    """In fp32, with each layer's input as one more output, under the layer's name."""

    def linear(self, x: Value, layer: Affine) -> Value:
        # Layers that share a weight share its smoothing, which the first one's input decides.
        if all(output.name != layer.name for output in self._graph.outputs):
            shape: list[int | str] = [f"rows of {layer.name}", layer.weight.shape[1]]
            spec = TensorSpec(name=layer.name, dtype="float32", shape=shape)
            self.output(spec, self.op.Identity(x))
        return super().linear(x, layer)
