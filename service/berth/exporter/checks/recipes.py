"""The quantization recipes for each precision, fastest first."""

from dataclasses import dataclass

from berth.model.spec import Role

_ALL = frozenset(Role) - {Role.OTHER}
# The layers that tolerate quantization best. The feed-forward's second matmul has the widest input
# range, and no later layer averages out the decoder's errors.
_ROBUST = frozenset({Role.ATTENTION, Role.FFN_UP})


@dataclass(frozen=True)
class Recipe:
    name: str
    roles: frozenset[Role]
    cost: float
    """The approximate run time, as a share of fp32's.

    With --recheck, it weighs a slower but safer recipe against running more inputs again.
    """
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
    """Returns the recipes to try. A model that the native kernels can run is always smoothed.

    Smoothing adds no run time in those kernels.
    """
    smoothed = [recipe for recipe in RECIPES[precision] if recipe.smoothed]
    return smoothed if has_description and smoothed else RECIPES[precision]
