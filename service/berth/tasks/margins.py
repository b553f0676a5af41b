"""How close a call was, in logits: how far they must move for the answer to change."""

import math

import numpy as np

from berth.tasks.logits import Logits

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


def odds_lead(probabilities: Logits) -> float:
    """The `lead` of the logits that a sigmoid made these from."""
    return lead(_logit(probabilities))


def distance(probabilities: Logits, thresholds: Logits) -> float:
    """From the probability that is nearest to its own threshold."""
    return float(np.abs(_logit(probabilities) - _logit(thresholds)).min(initial=math.inf))


def _logit(probabilities: Logits) -> Logits:
    logits: Logits = _log(probabilities) - _log(1 - probabilities)
    return logits


def _log(probabilities: Logits) -> Logits:
    logs: Logits = np.log(np.maximum(probabilities, _LEAST_PROBABILITY, dtype=np.float64))
    return logs
