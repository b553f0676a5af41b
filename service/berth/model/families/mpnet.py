"""MPNet: RoBERTa, with a learnt bias for each bucket of distances."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from berth.model.families.bert import PostNorm
from berth.model.spec import Attention, DistanceBias, Head

# transformers fixes these, whatever the config says.
_PAD_ID, _BUCKETS_A_SIDE, _EXACT, _FARTHEST = 1, 16, 8, 128


class MpNet(PostNorm):
    prefix = "mpnet"
    decoder_name = "lm_head.decoder"
    idle_weights = ("pooler.dense", "lm_head")
    attention_names = (
        "attention.attn.q",
        "attention.attn.k",
        "attention.attn.v",
        "attention.attn.o",
    )
    attention_norm_name = "attention.LayerNorm"

    @property
    def pad_id(self) -> int:
        return _PAD_ID

    def segments(self) -> None:
        return None

    def self_attention(self, at: str) -> Attention:
        return replace(super().self_attention(at), position=self._bias)

    def sequence_head(self) -> Head:
        return self.classifier("classifier.dense", "tanh", "classifier.out_proj")

    def mask_head(self) -> Head:
        return self.language_model("lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.bias")

    @cached_property
    def _bias(self) -> DistanceBias:
        config = self.config
        shape = config.relative_attention_num_buckets, config.num_attention_heads
        table = self.weights.read("encoder.relative_attention_bias.weight", *shape)
        reach = config.max_position_embeddings
        return DistanceBias(np.ascontiguousarray(table[buckets(np.arange(1 - reach, reach))].T))


def buckets(distances: np.ndarray) -> np.ndarray:
    """Maps distances to buckets as T5 does: one for each short distance, then ever wider ones."""
    sizes = np.abs(distances)
    steps = np.log2(np.maximum(sizes, _EXACT) / _EXACT) / np.log2(_FARTHEST / _EXACT)
    far = np.minimum(_EXACT + (steps * (_BUCKETS_A_SIDE - _EXACT)).astype(int), _BUCKETS_A_SIDE - 1)
    near_or_far = np.where(sizes < _EXACT, sizes, far)
    return np.asarray(near_or_far + _BUCKETS_A_SIDE * (distances < 0))
