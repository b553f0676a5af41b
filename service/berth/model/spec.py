"""An encoder as data. Versions store it, so a field is only ever added, and with a default.

A token is *marked* if its `token_type_ids` value is 1. Models that read one text have no other use
for that input, so it tells some steps which tokens to skip or to read.

The *picks* are the tokens that a head reads, such as the first token or the masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh"]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_BLOCK_TERMS = 1024
# Each block is more nodes in a graph, and more kernel launches on a GPU.
_MOST_BLOCKS = 64


class Role(StrEnum):
    """What a linear layer is for. A quantization recipe selects layers by their role."""

    ATTENTION = auto()
    FFN_UP = auto()
    FFN_DOWN = auto()
    DECODER = auto()
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class Int8:
    """The input becomes `(x - centre) * damping`, and is then quantized with a scale per token."""

    scales: Floats
    """The weights' quantization scales, one for each output."""
    centre: Floats | None = None
    damping: Floats | None = None


@dataclass(frozen=True, eq=False)
class Linear:
    """`activation(x @ weight.T + bias)`. The weight's type is the precision of the matmul."""

    name: str
    weight: Array
    bias: Floats | None = None
    activation: Activation | None = None
    role: Role = Role.OTHER
    input_floor: float | None = None
    """A value that the input never falls below, where one is known."""
    int8: Int8 | None = None

    @staticmethod
    def joined(layers: Sequence["Linear"], dtype: np.dtype[Any]) -> "Linear":
        """Joins layers that share an input into one. None may be in int8 or have an activation."""
        weight = np.concatenate([layer.weight for layer in layers]).astype(dtype, copy=False)
        biases = [
            np.zeros(len(layer.weight), np.float32) if layer.bias is None else layer.bias
            for layer in layers
        ]
        has_bias = any(layer.bias is not None for layer in layers)
        return Linear(
            f"{layers[0].name}.joined", weight, np.concatenate(biases) if has_bias else None
        )


@dataclass(frozen=True, eq=False)
class Norm:
    """LayerNorm or RMSNorm. One that is narrower than its input is applied to each head."""

    name: str
    weight: Floats
    bias: Floats | None
    epsilon: float
    rms: bool = False


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    weight: Array


@dataclass(frozen=True)
class Pool:
    """Pools each sequence's tokens into one vector. Several modes' vectors are concatenated."""

    modes: tuple[Pooling, ...]
    skips_marked: bool = False
    """Whether marked tokens, such as a prompt's, are left out. They must come before the rest."""


@dataclass(frozen=True)
class Normalize:
    """Scales each vector to unit L2 norm."""


@dataclass(frozen=True, eq=False)
class Splade:
    """Pools `log(1 + relu(decoder(x)))` over each row's tokens.

    It is one step so that no runtime holds every token's logits, which would be 63 MB for 512.
    """

    decoder: Linear
    mode: Literal["max", "sum"]
    logs: int = 1
    """How many times `log(1 + x)` is applied."""

    @property
    def blocks(self) -> list[slice]:
        """Slices of the vocabulary, for a runtime that computes all tokens' logits at once."""
        size = len(self.decoder.weight)
        step = max(_BLOCK_TERMS, -(-size // _MOST_BLOCKS))
        return [slice(start, min(start + step, size)) for start in range(0, size, step)]


@dataclass(frozen=True, eq=False)
class Lstm:
    """A bidirectional LSTM over each row's marked picks, which must follow one another.

    The other picks get zeros. Each array holds the forward direction and then the backward, with
    the gates in ONNX's order: input, output, forget, cell.
    """

    name: str
    input_weight: Floats
    """`[2, 4 * size, inputs]`"""
    state_weight: Floats
    """`[2, 4 * size, size]`"""
    bias: Floats
    """`[2, 4 * size]`"""


@dataclass(frozen=True, eq=False)
class Branches:
    """Several heads on one input, with their outputs side by side."""

    heads: tuple["Head", ...]


Step = Linear | Norm | Pool | Normalize | Splade | Lstm | Branches


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The sum of the tables' rows, and then `steps`."""

    words: Table
    segments: Table | None
    positions: Table | None
    steps: tuple[Step, ...]
    pad_id: int | None = None
    """If given, positions count from it plus one and skip pad tokens, as in RoBERTa."""


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE: channels `c` and `c + head_size / 2` rotate by the position times `frequencies[c]`."""

    frequencies: Floats

    def rope_cache(self, length: int) -> Floats:
        """For each position, the cosines and then the sines."""
        angles = np.arange(length, dtype=np.float32)[:, None] * self.frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


@dataclass(frozen=True, eq=False)
class DistanceBias:
    """A relative position bias, `[heads, distances]`, that is added to the attention scores.

    A distance is the query's position minus the key's. Distance 0 is in the middle of its axis.
    """

    bias: Floats


@dataclass(frozen=True, eq=False)
class Disentangled:
    """DeBERTa's relative attention: a score gains `q @ keys[bucket] + queries[bucket] @ k`."""

    buckets: NDArray[np.int32]
    """The bucket of each distance, laid out as in `DistanceBias`."""
    keys: Floats | None
    """`[heads, buckets, head_size]`"""
    queries: Floats | None


Position = Rotary | DistanceBias | Disentangled


@dataclass(frozen=True, eq=False)
class Attention:
    query: Linear
    """Already scaled, here or in `query_norm`, so that the scores need not be."""
    key: Linear
    """It may have fewer heads than `query`. Each then serves a group of adjacent query heads."""
    value: Linear
    output: Linear
    heads: int
    position: Position | None = None
    window: int | None = None
    """The farthest that a key may be from its query."""
    causal: bool = False
    """Whether a query sees no key after itself."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    skips_marked: bool = False
    """Whether marked tokens, such as ColBERT's padding, are masked as keys. They must come last."""
    int16: bool = False
    """Whether a runtime may multiply queries, keys and values in 16-bit integers."""

    @property
    def head_size(self) -> int:
        return len(self.query.weight) // self.heads

    @property
    def key_heads(self) -> int:
        return len(self.key.weight) // self.head_size

    @property
    def can_fold(self) -> bool:
        """Whether a few queries can attend without any token's key or value being computed."""
        has_mask = self.window is not None or self.causal or self.skips_marked
        has_more = self.position or self.query_norm or self.key_norm
        return not (has_mask or has_more) and self.key_heads == self.heads


@dataclass(frozen=True, eq=False)
class FeedForward:
    """`down(up(x))`, or `down(gate(x) * up(x))`."""

    up: Linear
    down: Linear
    gate: Linear | None = None


@dataclass(frozen=True, eq=False)
class Convolution:
    """A linear layer over `size` neighbouring tokens of a layer's input, added to its output."""

    taps: Linear
    size: int
    norm: Norm


@dataclass(frozen=True, eq=False)
class Layer:
    attention: Attention
    attention_norm: Norm | None
    feed_forward: FeedForward
    feed_forward_norm: Norm
    pre_norm: bool = False
    """Whether each block normalizes its input (pre-norm), rather than its sum with the residual."""
    convolution: Convolution | None = None
    attention_output_norm: Norm | None = None
    """Gemma's norm of a block's output, applied before the residual is added."""
    feed_forward_output_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class Head:
    steps: tuple[Step, ...]
    picks: Literal["first", "last", "masks"] | None = None
    """The tokens that the head reads, and so the only ones that the last layer computes."""
    pad_id: int | None = None
    """If given, `last` is the last token with another id, as in transformers' classifiers."""


@dataclass(frozen=True, eq=False)
class Encoder:
    embeddings: Embeddings
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: Head
