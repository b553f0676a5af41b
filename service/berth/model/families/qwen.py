"""Qwen2, which has biases on its queries, keys and values, and Qwen3, which has QK-norm."""

from berth.model.families.llama import Llama


class Qwen2(Llama):
    def has_bias(self, projection: str) -> bool:
        return projection in ("q", "k", "v")

    def is_local(self, index: int) -> bool:
        return bool(self.config.layer_types[index] == "sliding_attention")


class Qwen3(Qwen2):
    has_head_norms = True

    def has_bias(self, projection: str) -> bool:
        return projection != "mlp" and bool(self.config.attention_bias)
