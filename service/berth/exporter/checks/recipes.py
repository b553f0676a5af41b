"""The ways to reach each precision, fastest first."""

from dataclasses import dataclass

from berth.model.spec import Role

_ALL = frozenset(Role) - {Role.OTHER}
# The feed-forward's second matmul meets the widest inputs, and nothing evens out the decoder's.
_ROBUST = frozenset({Role.ATTENTION, Role.FFN_UP})


@dataclass(frozen=True)
class Recipe:
    name: str
    roles: frozenset[Role]
    cost: float
    """Roughly, as a share of fp32's. It weighs a safer recipe against running more rows again."""
    smoothed: bool = False


RECIPES = {
    "int8": [
        Recipe("plain", _ALL, 0.4),
        Recipe("smoothed", _ALL, 0.45, smoothed=True),
        Recipe("smoothed, part fp32", _ROBUST, 0.65, smoothed=True),
    ],
    "fp16": [Recipe("plain", _ALL, 0.5), Recipe("part fp32", _ROBUST, 0.7)],
    "bf16": [Recipe("plain", _ALL, 0.5)],
}


def recipes_for(precision: str, *, has_description: bool) -> list[Recipe]:
    """Smoothing costs the native kernels nothing, so a model that they run is always smoothed."""
    smoothed = [recipe for recipe in RECIPES[precision] if recipe.smoothed]
    return smoothed if has_description and smoothed else RECIPES[precision]
