"""The base class of model families, and the parts that families have in common."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np

from berth.errors import BerthError
from berth.model.spec import (
    Activation,
    Attention,
    Embeddings,
    Encoder,
    FeedForward,
    Floats,
    Head,
    Layer,
    Linear,
    Norm,
    Position,
    Role,
    Rotary,
    Table,
)

# By their names in transformers.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}
# The least value of each activation that has one near zero.
_FLOORS = {"gelu": -0.171, "gelu_tanh": -0.171, "relu": 0.0, "silu": -0.279}


class Weights(Protocol):
    """A checkpoint's weights in fp32, named without the family's `prefix`."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Floats: ...


class Family(ABC):
    """Reads one architecture. Each `*_head` is that of transformers' class for the task."""

    prefix: ClassVar[str]
    """A pattern: what a model with a head puts before the names of its encoder's weights."""
    words_name: ClassVar = "embeddings.word_embeddings"
    decoder_name: ClassVar[str]
    idle_weights: tuple[str, ...] = ()
    """Modules that a checkpoint may hold and a task not read, such as pretraining's heads."""
    lookalike_heads: ClassVar[tuple[str, ...]] = ("sequence", "token")
    """Heads whose weights have the same names, so that only the saved class tells them apart."""
    activation_keys: ClassVar[tuple[str, ...]] = ("hidden_act",)
    """The config keys that name activations. The first is the feed-forward's."""
    unsupported_keys: ClassVar[tuple[str, ...]] = ("is_decoder", "is_causal", "add_cross_attention")
    """The config keys that this family does not implement. None of them may be set."""
    longest_by_default: ClassVar[int | None] = None
    """The maximum length if the checkpoint allows more and --max-length is not given."""
    has_token_types: ClassVar = True
    renamed_in_memory: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Pieces of stored names that transformers replaces. With several, it splits the weight."""

    def __init__(self, config: Any, weights: Weights) -> None:
        """`config` is transformers' own, with its defaults filled in."""
        self.config, self.weights = config, weights
        self.hidden: int = config.hidden_size

    @classmethod
    def why_unsupported(cls, config: Any) -> str | None:
        """What in the config this class cannot describe. Such a model is traced."""
        for key in cls.unsupported_keys:
            if value := getattr(config, key, None):
                return f"config.json sets {key} to {value!r}"
        for key in cls.activation_keys:
            if (activation := getattr(config, key, "gelu")) not in ACTIVATIONS:
                return f"the model's activation is {activation!r}"
        return None

    @classmethod
    def standard_config(cls, config: dict[str, Any]) -> dict[str, Any] | None:
        """config.json in transformers' keys, if its `auto_map` is known to be this network."""
        return None

    @classmethod
    def names_in_memory(cls, name: str) -> list[str]:
        """transformers' names for a stored weight's equal parts, once it is loaded."""
        for stored, parts in cls.renamed_in_memory.items():
            if stored in name:
                names = (name.replace(stored, part) for part in parts)
                return [new for part in names for new in cls.names_in_memory(part)]
        return [name]

    def encoder(self, head: Head) -> Encoder:
        layers = tuple(map(self.layer, range(self.config.num_hidden_layers)))
        return Encoder(self.embeddings(), layers, self.final_norm(), head)

    @abstractmethod
    def embeddings(self) -> Embeddings: ...

    @abstractmethod
    def layer(self, index: int) -> Layer: ...

    def final_norm(self) -> Norm | None:
        return None

    @abstractmethod
    def sequence_head(self) -> Head: ...

    def token_head(self) -> Head:
        return Head((self.linear("classifier", self.config.num_labels),))

    def answer_head(self) -> Head:
        return Head((self.linear("qa_outputs", 2),))

    @abstractmethod
    def mask_head(self) -> Head: ...

    def logit_head(self, true_id: int, false_id: int | None) -> Head:
        """A language model's next-token logit for `true_id`, less that for `false_id`."""
        raise BerthError(f"a {self.config.model_type} model has no next-token logits to score by.")

    @property
    def pad_id(self) -> int | None:
        """The id that positions count from, as in `Embeddings.pad_id`."""
        return None

    @property
    def embedding_size(self) -> int:
        return self.hidden

    @property
    def is_tied(self) -> bool:
        return bool(self.config.tie_word_embeddings)

    @property
    def epsilon(self) -> float:
        return float(self.config.layer_norm_eps)

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[getattr(self.config, self.activation_keys[0])]

    @cached_property
    def words(self) -> Table:
        """The word embeddings. A checkpoint may store them only as the tied decoder's weight."""
        own, decoder = (
            f"{name}.weight" in self.weights for name in (self.words_name, self.decoder_name)
        )
        tied = decoder and not own and self.config.tie_word_embeddings
        table = self.table(self.decoder_name if tied else self.words_name, self.config.vocab_size)
        return replace(table, name=self.words_name)

    def table(self, name: str, rows: int) -> Table:
        return Table(name, self.weights.read(f"{name}.weight", rows, self.embedding_size))

    def linear(
        self,
        name: str,
        outputs: int | None = None,
        inputs: int | None = None,
        *,
        activation: Activation | None = None,
        bias: bool = True,
    ) -> Linear:
        """Reads a linear layer. `outputs` and `inputs` default to the hidden size."""
        outputs, read = outputs or self.hidden, self.weights.read
        weight = read(f"{name}.weight", outputs, inputs or self.hidden)
        return Linear(name, weight, read(f"{name}.bias", outputs) if bias else None, activation)

    def norm(self, name: str, size: int | None = None, *, bias: bool = True) -> Norm:
        size, read = size or self.hidden, self.weights.read
        shift = read(f"{name}.bias", size) if bias else None
        return Norm(name, read(f"{name}.weight", size), shift, self.epsilon)

    def classifier(self, dense: str, activation: Activation, output: str) -> Head:
        """A dense layer on the first token, and then the logits."""
        pooler = self.linear(dense, activation=activation)
        return Head((pooler, self.linear(output, self.config.num_labels)), "first")

    def language_model(self, dense: str, activation: Activation, norm: str, bias: str) -> Head:
        """Reads a masked LM head. `bias` names the decoder's bias, if it has none of its own."""
        size = self.embedding_size
        steps = self.linear(dense, size, activation=activation), self.norm(norm, size)
        return Head((*steps, self.decoder(bias)), "masks")

    def decoder(self, shared_bias: str | None) -> Linear:
        """Reads the decoder. A tied decoder takes the word embeddings' name, and is stored once."""
        name, words = self.decoder_name, self.words.weight
        tied = self.is_tied and f"{name}.weight" not in self.weights
        weight = words if tied else self.weights.read(f"{name}.weight", *words.shape)
        bias_name = f"{name}.bias" if f"{name}.bias" in self.weights else shared_bias
        bias = self.weights.read(bias_name, len(words)) if bias_name else None
        if tied or np.array_equal(weight, words):
            name, weight = self.words_name, words
        return Linear(name, weight, bias, role=Role.DECODER)

    def attention(
        self,
        query: Linear,
        key: Linear,
        value: Linear,
        output: Linear,
        position: Position | None = None,
        *,
        window: int | None = None,
        terms: int = 1,
    ) -> Attention:
        """Builds attention with its scale folded into the query.

        `terms` is how many products add up to a score.
        """
        width, heads = len(query.weight), self.config.num_attention_heads
        if width % heads:
            raise BerthError(f"a hidden size of {width} cannot be split into {heads} heads.")
        scale = (terms * width // heads) ** -0.5
        query, key, value, output = (
            replace(layer, role=Role.ATTENTION)
            for layer in (scaled(query, scale), key, value, output)
        )
        return Attention(query, key, value, output, heads, position, window)

    def feed_forward(self, up: Linear, down: Linear, gate: Linear | None = None) -> FeedForward:
        up, down = replace(up, role=Role.FFN_UP), replace(down, role=Role.FFN_DOWN)
        if gate:  # A gated output has no floor.
            return FeedForward(up, down, replace(gate, role=up.role, activation=self.activation))
        floor = _FLOORS.get(self.activation)
        return FeedForward(
            replace(up, activation=self.activation), replace(down, input_floor=floor)
        )


def scaled(layer: Linear, factor: float) -> Linear:
    scale = np.float32(factor)
    bias = None if layer.bias is None else layer.bias * scale
    return replace(layer, weight=layer.weight * scale, bias=bias)


def split(layer: Linear, *names: str) -> list[Linear]:
    """A fused layer's equal parts."""
    weights = np.split(layer.weight, len(names))
    biases = [None] * len(names) if layer.bias is None else np.split(layer.bias, len(names))
    return [
        Linear(f"{layer.name}.{name}", weight, bias)
        for name, weight, bias in zip(names, weights, biases, strict=True)
    ]


def rotary(parameters: dict[str, Any], head_size: int) -> Rotary:
    """Computes the RoPE frequencies from a config's `rope_parameters`."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    # Rounded to fp32 as torch's are, since far positions magnify the last bit.
    powers = (float(parameters["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = np.reciprocal(powers)
    if parameters["rope_type"] == "llama3":
        return Rotary(_llama3_frequencies(frequencies, parameters))
    factor = parameters["factor"] if parameters["rope_type"] == "linear" else 1
    return Rotary(np.divide(frequencies, factor, dtype=np.float32))


def _llama3_frequencies(frequencies: Floats, parameters: dict[str, Any]) -> Floats:
    """Slow channels are divided by the factor, fast ones are kept, and the rest are blended."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [0, 1])
    blended: Floats = frequencies * (kept + (1 - kept) / parameters["factor"])
    return blended.astype(np.float32)


def why_not_static_rotary(parameters: dict[str, Any]) -> str | None:
    if (share := parameters.get("partial_rotary_factor") or 1) != 1:
        return f"config.json sets partial_rotary_factor to {share}"
    # Dynamic scaling starts only past max_position_embeddings, which is the longest row.
    if (kind := parameters["rope_type"]) in ("default", "linear", "dynamic", "llama3"):
        return None
    return f"config.json sets rope_type to {kind!r}"
