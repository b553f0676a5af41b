"""From a model's outputs to probabilities and ranks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.floating[Any]]


def softmax(logits: Logits) -> Logits:
    powers: Logits = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    powers /= powers.sum(axis=-1, keepdims=True)
    return powers


def sigmoid(logits: Logits) -> Logits:
    probabilities: Logits = np.exp(-np.logaddexp(0, -logits, dtype=np.float64))
    return probabilities


def best_first(scores: Logits, count: int) -> list[int]:
    """The indices of the `count` highest scores."""
    if count >= len(scores):
        chosen = np.arange(len(scores))
    else:
        chosen = np.sort(np.argpartition(-scores, count)[:count])
    ranked: list[int] = chosen[np.argsort(-scores[chosen], kind="stable")].tolist()
    return ranked
