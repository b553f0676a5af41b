"""How an encoder's work grows with the length of a row."""

import math

from berth.model.lengths import LONGEST_ROW
from berth.model.spec import Encoder


def _matmul_work(encoder: Encoder) -> int:
    """Multiply-adds with weights, for one token."""
    return sum(
        part.weight.size
        for layer in encoder.layers
        for part in (
            *(getattr(layer.attention, name) for name in ("query", "key", "value", "output")),
            *(getattr(layer.feed_forward, name) for name in ("up", "down", "gate")),
        )
        if part
    )


def attention_length(encoder: Encoder) -> int:
    """The sequence length at which attention costs as much as the matmuls with weights."""
    if not encoder.layers:
        return LONGEST_ROW
    attentions = (layer.attention for layer in encoder.layers)
    per_pair = sum((2 - a.causal) * len(a.query.weight) for a in attentions if a.window is None)
    return max(1, _matmul_work(encoder) // max(per_pair, 1))


def longest_within(encoder: Encoder, work: int) -> int:
    """The longest row that takes no more than `work` multiply-adds."""
    even, per_token = attention_length(encoder), max(_matmul_work(encoder), 1)
    return int((math.sqrt(1 + 4 * work / per_token / even) - 1) * even / 2)
