"""Mistral: Llama with no biases, and one sliding window for all layers."""

from berth.model.families.llama import Llama


class Mistral(Llama):
    def has_bias(self, projection: str) -> bool:
        return False

    def is_local(self, index: int) -> bool:
        return self.config.sliding_window is not None
