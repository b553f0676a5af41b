"""Llama and SmolLM, and what other decoders share: RMSNorm, grouped heads and a causal mask."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from berth.errors import BerthError
from berth.model.families.base import Family, rotary, scaled, why_not_static_rotary
from berth.model.spec import Attention, Embeddings, Head, Layer, Linear, Norm, Role, Rotary


class Llama(Family):
    prefix = "model|transformer"
    words_name = "embed_tokens"
    decoder_name = "lm_head"
    idle_weights = ("lm_head",)
    unsupported_keys = ()
    # Many decoders allow 32,768 tokens, which would occupy a core far past a request's timeout.
    longest_by_default = 8192
    has_token_types = False
    has_head_norms = False
    """Whether each head of the queries and of the keys has a norm."""

    @classmethod
    def why_unsupported(cls, config: Any) -> str | None:
        reasons = map(why_not_static_rotary, _ropes(config).values())
        return super().why_unsupported(config) or next(filter(None, reasons), None)

    @property
    def epsilon(self) -> float:
        return float(self.config.rms_norm_eps)

    @property
    def is_causal(self) -> bool:
        return bool(getattr(self.config, "is_causal", True))

    @property
    def head_size(self) -> int:
        stated = getattr(self.config, "head_dim", None)
        return int(stated or self.hidden // self.config.num_attention_heads)

    @property
    def score_scale(self) -> float:
        return float(self.head_size**-0.5)

    def has_bias(self, projection: str) -> bool:
        """Whether a projection has a bias. `projection` is one of q, k, v, o and mlp."""
        return bool(self.config.mlp_bias if projection == "mlp" else self.config.attention_bias)

    def is_local(self, index: int) -> bool:
        """Whether a layer attends within the config's `sliding_window`."""
        return False

    def embeddings(self) -> Embeddings:
        return Embeddings(self.words, None, None, ())

    def layer(self, index: int) -> Layer:
        at, inner, bias = f"layers.{index}.", self.config.intermediate_size, self.has_bias("mlp")
        up, gate = (self.linear(f"{at}mlp.{n}_proj", inner, bias=bias) for n in ("up", "gate"))
        down = self.linear(f"{at}mlp.down_proj", inputs=inner, bias=bias)
        return Layer(
            self._attention(index),
            self.rms_norm(f"{at}input_layernorm"),
            self.feed_forward(up, down, gate),
            self.rms_norm(f"{at}post_attention_layernorm"),
            pre_norm=True,
        )

    def final_norm(self) -> Norm:
        return self.rms_norm("norm")

    def rms_norm(self, name: str, size: int | None = None) -> Norm:
        return replace(self.norm(name, size, bias=False), rms=True)

    def sequence_head(self) -> Head:
        score = self.linear("score", self.config.num_labels, bias=False)
        return Head((score,), "last", self.config.pad_token_id)

    def token_head(self) -> Head:
        bias = getattr(self.config, "token_classification_bias", True)
        return Head((self.linear("score", self.config.num_labels, bias=bias),))

    def mask_head(self) -> Head:
        raise BerthError(f"a {self.config.model_type} model is a decoder, and cannot do fill_mask.")

    def logit_head(self, true_id: int, false_id: int | None) -> Head:
        if getattr(self.config, "final_logit_softcapping", None):
            raise BerthError("config.json sets final_logit_softcapping, which is not supported.")
        rows = self.decoder(None).weight
        if not all(0 <= token < len(rows) for token in (true_id, false_id or 0)):
            raise BerthError("a token that the reranker scores by is outside its vocabulary.")
        weight = rows[[true_id]] - (0 if false_id is None else rows[[false_id]])
        return Head((Linear("logit score", weight),), "last")

    def _attention(self, index: int) -> Attention:
        config, at, size = self.config, f"layers.{index}.self_attn.", self.head_size
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % key_heads:
            raise BerthError(f"{heads} heads cannot share {key_heads} key/value heads evenly.")

        def projection(letter: str, outputs: int, inputs: int) -> Linear:
            layer = self.linear(f"{at}{letter}_proj", outputs, inputs, bias=self.has_bias(letter))
            return replace(layer, role=Role.ATTENTION)

        query, query_norm, key_norm = projection("q", heads * size, self.hidden), None, None
        if self.has_head_norms:
            query_norm, key_norm = (self.rms_norm(f"{at}{letter}_norm", size) for letter in "qk")
            query_norm = replace(query_norm, weight=query_norm.weight * self.score_scale)
        else:
            query = scaled(query, self.score_scale)
        key, value = (projection(letter, key_heads * size, self.hidden) for letter in "kv")
        output = projection("o", self.hidden, heads * size)
        is_local = self.is_local(index)
        position = self._rotaries["sliding_attention" if is_local else "full_attention"]
        # In transformers, a causal window's size includes the query's own token. A bidirectional
        # window's size is the farthest distance.
        window = config.sliding_window - self.is_causal if is_local else None
        masks = window, self.is_causal
        return Attention(query, key, value, output, heads, position, *masks, query_norm, key_norm)

    @cached_property
    def _rotaries(self) -> dict[str, Rotary]:
        return {kind: rotary(own, self.head_size) for kind, own in _ropes(self.config).items()}


def _ropes(config: Any) -> dict[str, dict[str, Any]]:
    """The rotary parameters by the kind of layer. Most configs have one set for both."""
    stated = config.rope_parameters
    return {kind: stated.get(kind, stated) for kind in ("full_attention", "sliding_attention")}
