"""BERT, and the families that differ from it only in names and small options."""

from dataclasses import replace
from typing import Any, ClassVar

from berth.errors import BerthError
from berth.model.families.base import Family
from berth.model.spec import Attention, Embeddings, Head, Layer, Step, Table


class PostNorm(Family):
    """BERT's embeddings and layers, under any names and with any attention."""

    layers: ClassVar = "encoder.layer"
    attention_names: ClassVar = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
    )
    attention_norm_name: ClassVar = "attention.output.LayerNorm"
    feed_forward_names: ClassVar = ("intermediate.dense", "output.dense", "output.LayerNorm")
    inner_key: ClassVar = "intermediate_size"

    def embeddings(self) -> Embeddings:
        steps: list[Step] = [self.norm("embeddings.LayerNorm", self.embedding_size)]
        if self.embedding_size != self.hidden:
            steps.append(self.linear("embeddings_project", inputs=self.embedding_size))
        return Embeddings(self.words, self.segments(), self.positions(), tuple(steps), self.pad_id)

    def segments(self) -> Table | None:
        rows = self.config.type_vocab_size
        return self.table("embeddings.token_type_embeddings", rows) if rows else None

    def positions(self) -> Table | None:
        return self.table("embeddings.position_embeddings", self.config.max_position_embeddings)

    def layer(self, index: int) -> Layer:
        at, inner = f"{self.layers}.{index}.", getattr(self.config, self.inner_key)
        up, down, norm = (at + name for name in self.feed_forward_names)
        return Layer(
            self.self_attention(at),
            self.norm(at + self.attention_norm_name),
            self.feed_forward(self.linear(up, inner), self.linear(down, inputs=inner)),
            self.norm(norm),
        )

    def self_attention(self, at: str) -> Attention:
        query, key, value, output = (self.linear(at + name) for name in self.attention_names)
        return self.attention(query, key, value, output)


class Bert(PostNorm):
    prefix = "bert"
    decoder_name = "cls.predictions.decoder"
    idle_weights: tuple[str, ...] = (
        "pooler.dense",
        "cls.predictions",
        "cls.seq_relationship",
    )

    @classmethod
    def why_unsupported(cls, config: Any) -> str | None:
        positions = getattr(config, "position_embedding_type", None)
        if positions not in (None, "absolute"):  # Tracing would get it wrong too.
            raise BerthError(
                f"config.json sets position_embedding_type to {positions!r}, which transformers "
                "now ignores. Write the model as ONNX with transformers 4, and export that file."
            )
        return super().why_unsupported(config)

    def sequence_head(self) -> Head:
        return self.classifier("pooler.dense", "tanh", "classifier")

    def mask_head(self) -> Head:
        at = "cls.predictions"
        return self.language_model(
            f"{at}.transform.dense", self.activation, f"{at}.transform.LayerNorm", f"{at}.bias"
        )


class Ernie(Bert):
    prefix = "ernie"

    def segments(self) -> Table | None:
        """The token type embeddings, plus the embedding of task type 0, which every token has."""
        segments = super().segments()
        if not (segments and self.config.use_task_id):
            return segments
        tasks = self.table("embeddings.task_type_embeddings", self.config.task_type_vocab_size)
        return replace(segments, weight=segments.weight + tasks.weight[0])


class Roberta(Bert):
    prefix = "roberta"
    decoder_name = "lm_head.decoder"
    idle_weights = ("pooler.dense", "lm_head")

    @property
    def pad_id(self) -> int:
        return int(self.config.pad_token_id)

    def sequence_head(self) -> Head:
        return self.classifier("classifier.dense", "tanh", "classifier.out_proj")

    def mask_head(self) -> Head:
        return self.language_model("lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.bias")


class Electra(Bert):
    prefix = "electra"
    decoder_name = "generator_lm_head"
    idle_weights = ("discriminator_predictions", "generator_predictions", "generator_lm_head")

    @property
    def embedding_size(self) -> int:
        return int(self.config.embedding_size)

    def sequence_head(self) -> Head:
        return self.classifier("classifier.dense", "gelu", "classifier.out_proj")

    def mask_head(self) -> Head:
        at = "generator_predictions"
        return self.language_model(
            f"{at}.dense", "gelu", f"{at}.LayerNorm", "generator_lm_head.bias"
        )


class DistilBert(Bert):
    prefix = "distilbert"
    decoder_name = "vocab_projector"
    idle_weights = ("vocab_transform", "vocab_layer_norm", "vocab_projector")
    activation_keys = ("activation",)
    has_token_types = False
    layers = "transformer.layer"
    attention_names = ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin")
    attention_norm_name = "sa_layer_norm"
    feed_forward_names = ("ffn.lin1", "ffn.lin2", "output_layer_norm")
    inner_key = "hidden_dim"

    @property
    def epsilon(self) -> float:
        return 1e-12  # Whatever the config says.

    def segments(self) -> None:
        return None

    def sequence_head(self) -> Head:
        return self.classifier("pre_classifier", "relu", "classifier")

    def mask_head(self) -> Head:
        return self.language_model(
            "vocab_transform", self.activation, "vocab_layer_norm", "vocab_projector.bias"
        )
