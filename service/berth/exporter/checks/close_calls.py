"""The statistics of --recheck: the margin threshold, and a confidence bound on agreement."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The threshold as a multiple of the RMS error. Errors are roughly normal, and only an overestimate
# of the margin can change an answer.
_ROOM = 3
_CLOSEST_SHARE = 0.25
_FEWEST_CLOSEST = 16
CONFIDENCE = 0.95


class Call(NamedTuple):
    """One input's margins in fp32 and int8, and whether the two answers are the same."""

    fp32_margin: float
    int8_margin: float
    is_same: bool

    @property
    def error(self) -> float:
        """How much int8 overestimates the margin of its own answer."""
        return self.int8_margin - (self.fp32_margin if self.is_same else -self.fp32_margin)


def threshold_for(calls: Sequence[Call]) -> float:
    """Returns the margin below which an int8 answer should run again in fp32.

    The threshold comes from int8's errors in the margin, since a sample may have no changed answer
    at all. Only the smallest margins count: confident answers saturate, and their errors are ten
    times smaller.
    """
    contested = sorted(call for call in calls if math.isfinite(call.error))
    closest = contested[: max(_FEWEST_CLOSEST, round(len(contested) * _CLOSEST_SHARE))]
    squares = [call.error**2 for call in closest]
    return _ROOM * math.sqrt(np.mean(squares)) if squares else 0.0


def lower_bound(same: int, count: int) -> float:
    """The one-sided Clopper-Pearson lower bound on a rate, given `same` successes in `count`."""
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
