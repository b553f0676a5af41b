"""DeBERTa-v2 and v3: scores that depend on the distance between a query and its key."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.model.families.base import ACTIVATIONS, Weights
from berth.model.families.bert import PostNorm
from berth.model.lengths import LONGEST_ROW
from berth.model.spec import (
    Attention,
    Convolution,
    Disentangled,
    Embeddings,
    Floats,
    Head,
    Layer,
    Linear,
    Step,
    Table,
)


class DebertaV2(PostNorm):
    prefix = "deberta"
    decoder_name = "cls.predictions.decoder"
    idle_weights: tuple[str, ...] = (
        "pooler.dense",
        "cls.predictions",
        "lm_predictions",
        "mask_predictions",
        # v3's checkpoints keep these from pretraining.
        "embeddings.position_embeddings",
        "embeddings.word_embeddings._weight",
    )
    activation_keys = ("hidden_act", "pooler_hidden_act", "conv_act")

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        self._norms_distances = "layer_norm" in getattr(config, "norm_rel_ebd", "").lower()
        # transformers makes these even where no score uses them.
        if config.relative_attention:
            self.idle_weights += ("encoder.rel_embeddings",)
        if self._norms_distances:
            self.idle_weights += ("encoder.LayerNorm",)

    @classmethod
    def why_unsupported(cls, config: Any) -> str | None:
        head_size = config.hidden_size // config.num_attention_heads
        if getattr(config, "attention_head_size", head_size) != head_size:
            return "config.json sets an attention_head_size of its own"
        return super().why_unsupported(config)

    @property
    def embedding_size(self) -> int:
        return int(getattr(self.config, "embedding_size", self.hidden))

    @property
    def is_tied(self) -> bool:
        return super().is_tied or not self.config.legacy  # The new head has no decoder.

    def embeddings(self) -> Embeddings:
        steps: list[Step] = [self.norm("embeddings.LayerNorm")]
        if (size := self.embedding_size) != self.hidden:
            steps.insert(0, self.linear("embeddings.embed_proj", inputs=size, bias=False))
        return Embeddings(self.words, self.segments(), self.positions(), tuple(steps))

    def positions(self) -> Table | None:
        return super().positions() if self.config.position_biased_input else None

    def layer(self, index: int) -> Layer:
        layer, size = super().layer(index), getattr(self.config, "conv_kernel_size", 0)
        return replace(layer, convolution=self._convolution(size)) if size and not index else layer

    def self_attention(self, at: str) -> Attention:
        own, config = f"{at}attention.self.", self.config
        query, key, value = (self.linear(f"{own}{name}_proj") for name in ("query", "key", "value"))
        kinds = {"c2p", "p2c"}.intersection(config.pos_att_type or ())
        output = self.linear(f"{at}attention.output.dense")
        attention = self.attention(query, key, value, output, terms=1 + len(kinds))
        if not config.relative_attention:
            return attention

        def projected(kind: str, shared: Linear, name: str, scale: float = 1) -> Floats | None:
            """Projects the relative position embeddings now, since no text changes them."""
            if kind not in kinds:
                return None
            layer = shared if getattr(config, "share_att_key", False) else self.linear(own + name)
            assert layer.bias is not None
            rows = (self._distance_embeddings @ layer.weight.T + layer.bias) * np.float32(scale)
            return np.ascontiguousarray(rows.reshape(len(rows), attention.heads, -1).swapaxes(0, 1))

        scale = ((1 + len(kinds)) * attention.head_size) ** -0.5
        keys = projected("c2p", key, "pos_key_proj")
        queries = projected("p2c", query, "pos_query_proj", scale)
        return replace(attention, position=Disentangled(self._buckets, keys, queries))

    def sequence_head(self) -> Head:
        activation = ACTIVATIONS[self.config.pooler_hidden_act]
        return self.classifier("pooler.dense", activation, "classifier")

    def mask_head(self) -> Head:
        at, inner = "cls.predictions", "cls.predictions.transform"
        if not self.config.legacy:
            at = inner = "lm_predictions.lm_head"
        return self.language_model(
            f"{inner}.dense", self.activation, f"{inner}.LayerNorm", f"{at}.bias"
        )

    @cached_property
    def _farthest(self) -> int:
        stated = self.config.max_relative_positions
        return int(stated if stated > 0 else self.config.max_position_embeddings)

    @cached_property
    def _buckets_a_side(self) -> int:
        return max(getattr(self.config, "position_buckets", 0), 0) or self._farthest

    @cached_property
    def _buckets(self) -> NDArray[np.int32]:
        reach, span = max(self.config.max_position_embeddings, LONGEST_ROW), self._buckets_a_side
        distances = np.arange(1 - reach, reach)
        if getattr(self.config, "position_buckets", 0) > 0:
            distances = log_buckets(distances, span, self._farthest)
        return np.asarray(np.clip(distances + span, 0, 2 * span - 1), np.int32)

    @cached_property
    def _distance_embeddings(self) -> Floats:
        shape = 2 * self._buckets_a_side, self.hidden
        rows = self.weights.read("encoder.rel_embeddings.weight", *shape)
        if not self._norms_distances:
            return rows
        norm, centred = self.norm("encoder.LayerNorm"), rows - rows.mean(axis=1, keepdims=True)
        spread = np.sqrt(rows.var(axis=1, keepdims=True) + norm.epsilon)
        normed: Floats = centred / spread * norm.weight + norm.bias
        return normed

    def _convolution(self, size: int) -> Convolution:
        name, hidden, groups = (
            "encoder.conv.conv",
            self.hidden,
            getattr(self.config, "conv_groups", 1),
        )
        stored = self.weights.read(f"{name}.weight", hidden, hidden // groups, size)
        # As one dense layer, with zeros between the groups.
        taps = np.zeros((hidden, size, hidden), np.float32)
        for group in np.split(np.arange(hidden), groups):
            own = slice(group[0], group[-1] + 1)
            taps[own, :, own] = stored[own].swapaxes(1, 2)
        activation = ACTIVATIONS[getattr(self.config, "conv_act", "tanh")]
        bias = self.weights.read(f"{name}.bias", hidden)
        layer = Linear(name, taps.reshape(hidden, -1), bias, activation)
        return Convolution(layer, size, self.norm("encoder.conv.LayerNorm"))


def log_buckets(distances: np.ndarray, count: int, farthest: int) -> np.ndarray:
    """Maps distances to buckets: one for each short distance, then logarithmically wider ones.

    It rounds in fp32, as transformers does.
    """
    exact, sizes = count // 2, np.abs(distances)
    ratios = np.append(np.maximum(sizes, exact), farthest - 1).astype(np.float32) / exact
    *logs, whole = np.log(ratios.astype(np.float64)).astype(np.float32)
    far = np.ceil(np.array(logs) / whole * (exact - 1)).astype(int) + exact
    return np.where(sizes <= exact, distances, far * np.sign(distances))
