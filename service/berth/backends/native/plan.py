"""An encoder's operations, recorded as a plan that the C++ core runs in one call."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from berth.backends.native import _core
from berth.errors import BerthError, first_line
from berth.model.forward import forward
from berth.model.spec import (
    BFLOAT16,
    Array,
    Attention,
    Disentangled,
    DistanceBias,
    Embeddings,
    Encoder,
    Linear,
    Lstm,
    Norm,
    Pool,
    Position,
    Rotary,
    Splade,
)
from berth.repository.layout import DESCRIPTION_FILE

Keep = Callable[[Array], Array]


def record_plan(
    encoder: Encoder, max_length: int, instruction_set: str, keep: Keep | None = None
) -> _core.Plan:
    """Records the encoder's forward pass as a plan for the C++ core.

    The plan copies the encoder's arrays, since a view would keep the whole file in memory.
    If given, `keep` copies the large arrays, for example into memory that workers share.
    """
    plan = _core.Plan(instruction_set)
    try:
        forward(Recorder(plan, max_length, keep), encoder)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise BerthError(f"{DESCRIPTION_FILE} is damaged: {first_line(error)}") from error
    return plan


class Recorder:
    def __init__(self, plan: _core.Plan, max_length: int, keep: Keep | None = None) -> None:
        self._plan, self._keep = plan, keep
        # Layers share position tables. A cached method would form a cycle and keep the plan alive.
        self._rope_cache, self._tables = (
            cache(partial(Rotary.rope_cache, length=max_length)),
            cache(_tables_of),
        )

    def embed(self, embeddings: Embeddings) -> int:
        segments, positions = (
            _readable(table.weight).copy() if table else None
            for table in (embeddings.segments, embeddings.positions)
        )
        words = (self._keep or np.ndarray.copy)(_readable(embeddings.words.weight))
        return self._plan.embed(words, segments, positions, embeddings.pad_id)

    def linear(
        self, x: int, layer: Linear, *, gate: int | None = None, residual: int | None = None
    ) -> int:
        activation = _core.Activation[layer.activation or "none"]
        return self._plan.linear(
            x, activation=activation, gate=gate, residual=residual, **self._weights(layer)
        )

    def project(self, x: int, layers: Sequence[Linear]) -> list[int]:
        return [self.linear(x, layer) for layer in layers]  # The core packs `x` once for them all.

    def norm(self, x: int, norm: Norm) -> int:
        return self._plan.norm(x, norm.weight, norm.bias, norm.epsilon, norm.rms)

    def add(self, x: int, residual: int) -> int:
        return self._plan.add(x, residual)

    def concat(self, parts: Sequence[int]) -> int:
        return self._plan.concat(parts)

    def rotate(self, x: int, rotary: Rotary, picked: bool = False) -> int:
        return self._plan.rotate(x, self._rope_cache(rotary))

    def attend(self, q: int, k: int, v: int, attention: Attention, picked: bool = False) -> int:
        masks = attention.window, attention.causal, attention.skips_marked
        tables = self._tables(attention.position)
        return self._plan.attend(q, k, v, attention.heads, *masks, attention.int16, **tables)

    def attend_folded(self, q: int, x: int, attention: Attention) -> int:
        key, value = attention.key, attention.value
        return self._plan.attend_folded(q, x, attention.heads, key.weight, value.weight, value.bias)

    def pick(self, x: int) -> int:
        return self._plan.pick(x)

    def lstm(self, x: int, step: Lstm) -> int:
        gates = self._plan.linear(x, np.concatenate(step.input_weight), step.bias.ravel())
        return self._plan.lstm(gates, *step.state_weight)

    def pool(self, x: int, pool: Pool) -> int:
        return self._plan.pool(x, [_core.Pooling[mode] for mode in pool.modes], pool.skips_marked)

    def splade(self, x: int, step: Splade) -> int:
        sums = {"max": False, "sum": True}[step.mode]
        return self._plan.splade(x, sums, step.logs, **self._weights(step.decoder))

    def normalize(self, x: int) -> int:
        return self._plan.normalize(x)

    def neighbours(self, x: int, size: int) -> int:
        return self._plan.neighbours(x, size)

    def per_token(self, x: int, block: Callable[[int], int]) -> int:
        return block(x)  # The core finds such runs of steps by itself.

    def _weights(self, layer: Linear) -> dict[str, Any]:
        int8 = vars(layer.int8) | {"input_floor": layer.input_floor} if layer.int8 else {}
        return {"weight": _widened(layer.weight), "bias": layer.bias, "keep": self._keep, **int8}


def _widened(weight: Array) -> Array:
    """Converts fp16 and bf16 weights to fp32, in which a CPU multiplies them."""
    return weight.astype(np.float32) if weight.dtype == np.float16 else _readable(weight)


def _readable(array: Array) -> Array:
    """Converts bf16, which the core cannot read, to fp32."""
    return array.astype(np.float32) if array.dtype == BFLOAT16 else array


def _tables_of(position: Position | None) -> dict[str, Any]:
    if isinstance(position, DistanceBias):
        return {"bias": position.bias.copy()}
    if isinstance(position, Disentangled):
        tables = {"bucket_keys": position.keys, "bucket_queries": position.queries}
        if terms := {name: np.concatenate(t) for name, t in tables.items() if t is not None}:
            return terms | {"buckets": position.buckets.reshape(1, -1).copy()}
    return {}
