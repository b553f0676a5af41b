"""The quality gate of `berth compare`: whether model B may replace model A."""

import math

from berth.errors import BerthError
from berth.evaluation.examples import Metrics

# In floats, 0.8 - 0.7 is more than 0.1.
_ROUNDING = 1e-9


def check_max_drop(max_drop: float) -> None:
    """Refuse a drop outside [0, 1). A user who writes 1 for one point would disable the gate."""
    if not 0 <= max_drop < 1:
        raise BerthError(
            "--max-drop is in the metric's own unit, from 0 to below 1: "
            "0.01 allows one percentage point."
        )


def judge(report: Metrics, metric: str, max_drop: float) -> Metrics:
    values = [report[side]["metrics"][metric] for side in "ab"]
    is_defined = all(value is not None and math.isfinite(value) for value in values)
    drop = values[0] - values[1] if is_defined else None
    if drop is None:
        reason = f"{metric} is undefined"
    elif drop > max_drop + _ROUNDING:
        reason = f"B's {metric} is {drop:.4g} below A's, and --max-drop is {max_drop:g}"
    elif report["failed"]:
        reason = f"every row must be scored, and {report['failed']} failed"
    else:
        reason = None
    return {
        "metric": metric,
        "drop": drop,
        "max_drop": max_drop,
        "passed": reason is None,
        "reason": reason,
    }
