"""What nomic-bert and GTE share: post-norm layers with rotary positions and a gated feed-forward.

Both were published with code of their own, which transformers has since taken in.
"""

import json
from abc import abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar

from berth.errors import BerthError
from berth.model.families.base import Family, rotary, why_not_static_rotary
from berth.model.spec import Embeddings, Head, Layer, Rotary


class RotaryBert(Family):
    has_biases: ClassVar[bool]
    """Whether the attention layers and the feed-forward's output layer have biases."""
    embedding_norm_name: ClassVar = "embeddings.LayerNorm"

    @classmethod
    def why_unsupported(cls, config: Any) -> str | None:
        size = getattr(config, "head_dim", None)
        if size and size * config.num_attention_heads != config.hidden_size:
            return f"config.json sets head_dim to {size}"
        return super().why_unsupported(config) or why_not_static_rotary(config.rope_parameters)

    @property
    def is_renamed(self) -> bool:
        """Whether the weights have transformers' names rather than the publisher's.

        save_pretrained writes the publisher's names, unless `save_original_format` is off.
        """
        return "layers.0.self_attn.q_proj.weight" in self.weights

    def embeddings(self) -> Embeddings:
        rows = self.config.type_vocab_size
        segments = self.table("embeddings.token_type_embeddings", rows) if rows else None
        norm = self.norm("embeddings.LayerNorm" if self.is_renamed else self.embedding_norm_name)
        return Embeddings(self.words, segments, None, (norm,))

    def layer(self, index: int) -> Layer:
        if not self.is_renamed:
            return self.original_layer(index)
        at, inner, bias = f"layers.{index}.", self.config.intermediate_size, self.has_biases
        query, key, value, output = (
            self.linear(f"{at}self_attn.{letter}_proj", bias=bias) for letter in "qkvo"
        )
        up, gate = (self.linear(f"{at}mlp.{n}_proj", inner, bias=False) for n in ("up", "gate"))
        down = self.linear(f"{at}mlp.down_proj", inputs=inner, bias=bias)
        return Layer(
            self.attention(query, key, value, output, self.position),
            self.norm(f"{at}post_attention_layernorm"),
            self.feed_forward(up, down, gate),
            self.norm(f"{at}post_mlp_layernorm"),
        )

    @abstractmethod
    def original_layer(self, index: int) -> Layer: ...

    def sequence_head(self) -> Head:
        return self.classifier("pooler.dense", "tanh", "classifier")

    def answer_head(self) -> Head:
        raise BerthError(
            "the checkpoint has no trained question_answering head that Berth can check, "
            f"since transformers has none for {self.config.model_type}."
        )

    @cached_property
    def position(self) -> Rotary:
        return rotary(self.config.rope_parameters, self.hidden // self.config.num_attention_heads)


def names_only(auto_map: object, classes: Collection[str], repositories: Collection[str]) -> bool:
    """Whether each reference is `module.Class` or `repository--module.Class`, of those given.

    A bare reference is to a file in the checkpoint, as the publishers' own checkpoints and their
    fine-tunes have. That file is never opened, and its name is trusted: the settings must still be
    known, and every weight must be read, at the shape that they call for. So only a copy whose
    arithmetic was edited, with the same names and weights, would pass for the original.
    """
    places = ("", *(f"{repository}--" for repository in repositories))
    known = [place + name for place in places for name in classes]
    return isinstance(auto_map, dict) and all(name in known for name in auto_map.values())


def check_same(config: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
    """Refuses settings that differ from `usual`. Absent, null, false and 0 all count as off."""
    for key, value in usual.items():
        if (config.get(key) or None) != (value or None):
            raise another_network(config, key)


def positive(config: Mapping[str, Any], key: str) -> float:
    if not (isinstance(value := config.get(key), int | float) and value > 0):
        raise another_network(config, key)
    return value


def another_network(config: Mapping[str, Any], key: str) -> BerthError:
    says = f"sets {key} to {json.dumps(config[key])}" if key in config else f"has no {key}"
    return BerthError(
        f"config.json {says}, so the checkpoint needs code of its own (auto_map), "
        "which Berth never runs. Write the model as ONNX, and export that file."
    )
