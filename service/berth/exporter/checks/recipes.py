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
    smoothed: bool = False


RECIPES = {
    "int8": [
        Recipe("plain", _ALL),
        Recipe("smoothed", _ALL, smoothed=True),
        Recipe("smoothed, part fp32", _ROBUST, smoothed=True),
    ],
    "fp16": [Recipe("plain", _ALL), Recipe("part fp32", _ROBUST)],
}
