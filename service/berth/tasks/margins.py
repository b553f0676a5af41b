"""Margins: how far the logits must move for an answer to change."""

import math

import numpy as np

from berth.tasks.logits import Logits

# Below the least float32, which a probability may have been rounded to.
_LEAST_PROBABILITY = 1e-45


def leads(logits: Logits) -> Logits:
    """The gap between the two highest logits, along the last axis."""
    if logits.shape[-1] < 2:
        return np.full(logits.shape[:-1], math.inf)
    best_two = np.partition(logits, -2, axis=-1)[..., -2:]
    return best_two[..., 1] - best_two[..., 0]


def lead(logits: Logits) -> float:
    """The least of the `leads`."""
    return float(leads(logits).min())


def probability_lead(probabilities: Logits) -> float:
    """The `lead` of the logits that a softmax made these from."""
    return lead(log(probabilities))


def odds_lead(probabilities: Logits) -> float:
    """The `lead` of the logits that a sigmoid made these from."""
    return lead(logit(probabilities))


def distances(probabilities: Logits, thresholds: Logits) -> Logits:
    """How far each probability is from its own threshold."""
    return np.abs(logit(probabilities) - logit(thresholds))


def distance(probabilities: Logits, thresholds: Logits) -> float:
    """The least of the `distances`."""
    return float(distances(probabilities, thresholds).min(initial=math.inf))


def logit(probabilities: Logits) -> Logits:
    logits: Logits = log(probabilities) - log(1 - probabilities)
    return logits


def log(probabilities: Logits) -> Logits:
    logs: Logits = np.log(np.maximum(probabilities, _LEAST_PROBABILITY, dtype=np.float64))
    return logs
