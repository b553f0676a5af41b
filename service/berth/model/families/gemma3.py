"""Gemma 3's text model and EmbeddingGemma: Qwen3's layers, with a norm after each block too."""

from dataclasses import replace

from berth.model.families.qwen import Qwen3
from berth.model.spec import Embeddings, Layer, Norm


class Gemma3(Qwen3):
    activation_keys = ("hidden_activation",)

    @property
    def is_causal(self) -> bool:
        return super().is_causal and not self.config.use_bidirectional_attention

    @property
    def score_scale(self) -> float:
        return float(self.config.query_pre_attn_scalar**-0.5)

    def embeddings(self) -> Embeddings:
        words = replace(self.words, weight=self.words.weight * self.hidden**0.5)
        return Embeddings(words, None, None, ())

    def layer(self, index: int) -> Layer:
        layer, at = super().layer(index), f"layers.{index}."
        return replace(
            layer,
            # The name `post_attention_layernorm` is Llama's norm of the feed-forward's input, but
            # Gemma's norm of the attention's output.
            attention_output_norm=layer.feed_forward_norm,
            feed_forward_norm=self.rms_norm(f"{at}pre_feedforward_layernorm"),
            feed_forward_output_norm=self.rms_norm(f"{at}post_feedforward_layernorm"),
        )

    def rms_norm(self, name: str, size: int | None = None) -> Norm:
        norm = super().rms_norm(name, size)
        return replace(norm, weight=1 + norm.weight)
