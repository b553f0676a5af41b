"""How close a call was, in logits: how far they must move for the answer to change."""

import math

import numpy as np

from berth.tasks.base import Logits

# Below the least float32, which a probability may have been rounded to.
_LEAST_PROBABILITY = 1e-45


def lead(logits: Logits) -> float:
    """Of the best over the runner-up, along the last axis. The least, if there are several."""
    if logits.shape[-1] < 2:
        return math.inf
    best_two = np.partition(logits, -2, axis=-1)[..., -2:]
    return float((best_two[..., 1] - best_two[..., 0]).min())


def probability_lead(probabilities: Logits) -> float:
    """The `lead` of the logits that a softmax made these from."""
    return lead(_log(probabilities))


def lead_or_distance_to(threshold: float, probabilities: Logits) -> float:
    """For labels that are scored alone: a result names the best, and those over the threshold."""
    logits = _logit(probabilities)
    return min(lead(logits), float(np.abs(logits - _logit(np.array(threshold))).min()))


def _logit(probabilities: Logits) -> Logits:
    logits: Logits = _log(probabilities) - _log(1 - probabilities)
    return logits


def _log(probabilities: Logits) -> Logits:
    logs: Logits = np.log(np.maximum(probabilities, _LEAST_PROBABILITY, dtype=np.float64))
    return logs
