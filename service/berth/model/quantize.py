"""Reduced precision. Only the weights of the large matmuls and of the tables are changed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from berth.model.spec import BFLOAT16, Attention, Encoder, Floats, Int8, Linear, Role, Table

# Without VNNI, x86 adds two products in saturating 16-bit arithmetic. 2 * 255 * 64 just fits.
_WEIGHT_STEPS = 64
SMALLEST_RANGE = 1e-6

Reduced = Literal["fp16", "bf16", "int8"]


@dataclass(frozen=True)
class Channels:
    """The range and mean of each channel of a layer's input, as seen during calibration."""

    low: Floats
    high: Floats
    mean: Floats

    @classmethod
    def merged(cls, runs: Sequence[Floats]) -> Self:
        """Merges the statistics of several runs. Each run is `[low, high, mean]`."""
        low, high, mean = np.array(runs).swapaxes(0, 1)
        return cls(low.min(axis=0), high.max(axis=0), mean.mean(axis=0))


@dataclass(frozen=True)
class Quantization:
    precision: Reduced
    roles: Collection[Role]
    seen: Mapping[str, Channels] | None = None
    """Calibration statistics by layer name. If given, the inputs of int8 layers are smoothed."""
    int16_attention: bool = True
    """Whether an int8 model's attention may multiply 16-bit integers."""

    @property
    def has_half_states(self) -> bool:
        """Whether the hidden states are in fp16.

        They stay in fp32 if the feed-forward's output does, since that is the first to overflow.
        """
        return self.precision == "fp16" and Role.FFN_DOWN in self.roles

    def encoder(self, encoder: Encoder) -> Encoder:
        kept: tuple[Linear, ...] = ()
        if encoder.head.picks and (last := encoder.layers[-1].attention).can_fold:
            kept = last.key, last.value  # Folded attention makes these nearly free.

        def reduced(part: Any) -> Any:
            if isinstance(part, Linear):
                return part if part in kept else self.linear(part)
            if isinstance(part, Table):
                return self.table(part)
            if isinstance(part, tuple):
                return tuple(map(reduced, part))
            if not is_dataclass(part) or isinstance(part, type):
                return part
            parts = {field.name: reduced(getattr(part, field.name)) for field in fields(part)}
            if isinstance(part, Attention) and self.precision == "int8":
                parts["int16"] = self.int16_attention
            # What layers share, such as their positions, stays one object.
            is_same = all(parts[name] is getattr(part, name) for name in parts)
            return part if is_same else replace(part, **parts)

        result: Encoder = reduced(encoder)
        return result

    def table(self, table: Table) -> Table:
        return replace(table, weight=table.weight.astype(self._half))

    def linear(self, layer: Linear) -> Linear:
        if layer.role not in self.roles:
            return layer
        if self.precision != "int8":
            return replace(layer, weight=layer.weight.astype(self._half))
        return _rounded(layer) if self.seen is None else _smoothed(layer, self.seen[layer.name])

    @property
    def _half(self) -> np.dtype[Any]:
        return BFLOAT16 if self.precision == "bf16" else np.dtype(np.float16)


def _rounded(layer: Linear) -> Linear:
    scales = np.maximum(np.abs(layer.weight).max(axis=1), SMALLEST_RANGE) / _WEIGHT_STEPS
    # In the order `[in, out]`, which is the one that integer matmuls read.
    integers = np.rint(layer.weight / scales[:, None]).astype(np.int8, order="F")
    return replace(layer, weight=integers, int8=Int8(scales))


def _smoothed(layer: Linear, seen: Channels) -> Linear:
    """Quantizes with smoothing, so that a few outlier channels do not use up the int8 range."""
    # Centring a one-sided input would lose the floor that makes its steps finer.
    is_centred = layer.input_floor is None
    centre = seen.mean if is_centred else np.zeros_like(seen.mean)
    peaks = np.maximum(seen.high - centre, centre - seen.low)
    typical = max(float(np.median(peaks)), SMALLEST_RANGE)
    # Half of a channel's excess, in logarithms, moves from the input to the weights.
    damping = np.sqrt(typical / np.maximum(peaks, typical))
    rounded = _rounded(replace(layer, weight=layer.weight / damping))
    assert rounded.int8
    scales = rounded.int8.scales
    # With this bias, the rounded weights are exact for the mean input.
    exact = layer.weight @ seen.mean + (0 if layer.bias is None else layer.bias)
    bias = exact - rounded.weight @ ((seen.mean - centre) * damping) * scales
    return replace(rounded, bias=bias, int8=Int8(scales, centre if is_centred else None, damping))
