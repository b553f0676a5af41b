"""The statistics of --recheck: which margins int8 could get wrong, and what a sample shows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Of the errors' root mean square. They are about normal, and only one sign changes an answer.
_ROOM = 3
_CLOSEST_SHARE = 0.25
_FEWEST_CLOSEST = 16
CONFIDENCE = 0.95


class Call(NamedTuple):
    """One input, as both precisions answered it."""

    fp32_margin: float
    int8_margin: float
    is_same: bool

    @property
    def error(self) -> float:
        """By how much int8 overrates its own answer."""
        return self.int8_margin - (self.fp32_margin if self.is_same else -self.fp32_margin)


def threshold_for(calls: Sequence[Call]) -> float:
    """From the errors in the margin, since a sample may well hold no changed answer.

    Only the closest calls count: a model's sure answers saturate, and err ten times less.
    """
    contested = sorted(call for call in calls if math.isfinite(call.error))
    closest = contested[: max(_FEWEST_CLOSEST, round(len(contested) * _CLOSEST_SHARE))]
    squares = [call.error**2 for call in closest]
    return _ROOM * math.sqrt(np.mean(squares)) if squares else 0.0


def lower_bound(same: int, count: int) -> float:
    """Clopper and Pearson's, one-sided: the rate at which `same` or more would be a surprise."""
    if not same:
        return 0.0
    outcomes = np.arange(same, count + 1)
    log_factorials = np.concatenate([[0], np.cumsum(np.log(np.arange(1, count + 1)))])
    log_ways = log_factorials[count] - log_factorials[outcomes] - log_factorials[count - outcomes]
    low, high = 0.0, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        logs = log_ways + outcomes * math.log(rate) + (count - outcomes) * math.log1p(-rate)
        low, high = (rate, high) if np.exp(logs).sum() < 1 - CONFIDENCE else (low, rate)
    return low
