"""How near an answer is to the reference's, from 0 to 1."""

from itertools import combinations
from typing import Any

import numpy as np


def agreement(task: str, ours: Any, reference: Any) -> float:
    if task == "embedding":
        return float(np.dot(ours, reference) / np.linalg.norm(ours) / np.linalg.norm(reference))
    if task == "regression":  # The share of pairs of passages in the same order.
        pairs = list(combinations(zip(ours, reference, strict=True), 2))
        return sum((a > b) == (x > y) for (a, x), (b, y) in pairs) / len(pairs)
    return float(ours == reference)


def least_agreement(task: str, precision: str, is_peer: bool) -> float:
    if precision == "fp32":
        return 0.999 if task == "embedding" else 0.95
    # A quantized peer is as accurate as it is. That is for the table to show.
    return 0.0 if is_peer else 0.85
