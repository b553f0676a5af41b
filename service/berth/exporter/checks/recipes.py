"""The ways to reach each precision, fastest first."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from berth.exporter.onnx.builder import Graph, Role
from berth.exporter.onnx.precisions import Channels, HalfGraph, Int8Graph

Calibrate = Callable[[], Mapping[str, Channels]]

_ALL = {Role.ATTENTION, Role.EXPAND, Role.CONTRACT, Role.DECODER}
# The feed-forward's second product meets the widest inputs, and nothing evens out the decoder's.
_ROBUST = {Role.ATTENTION, Role.EXPAND}


@dataclass(frozen=True)
class Recipe:
    name: str
    new_graph: Callable[[Calibrate], Graph]


RECIPES = {
    "int8": [
        Recipe("plain", lambda _: Int8Graph(_ALL)),
        Recipe("smoothed", lambda calibrate: Int8Graph(_ALL, calibrate())),
        Recipe("smoothed, part fp32", lambda calibrate: Int8Graph(_ROBUST, calibrate())),
    ],
    "fp16": [
        Recipe("plain", lambda _: HalfGraph(_ALL)),
        Recipe("part fp32", lambda _: HalfGraph(_ROBUST)),
    ],
}
