"""The C++ core. A value is an int. What does not fit raises `ValueError` or `TypeError`."""

from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from berth.model.spec import Array, Floats

Activation = Enum("Activation", "none gelu gelu_tanh relu silu tanh")
Pooling = Enum("Pooling", "cls max mean mean_sqrt_len_tokens weightedmean lasttoken")

def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""

def has_amx() -> bool: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...

class Batch:
    def __init__(
        self,
        ids: ArrayLike,
        token_type_ids: ArrayLike,
        lengths: ArrayLike,
        output_indices: ArrayLike,
        output_counts: ArrayLike,
        /,
    ) -> None:
        """Sequences, end to end. An output index counts from the start of its own sequence."""

class Plan:
    """Layers are copied as they are recorded. Tables are kept, and must not change."""

    def __init__(self, instruction_set: str, /) -> None: ...
    def embed(
        self,
        words: Array,
        segments: Array | None = None,
        positions: Array | None = None,
        pad_id: int | None = None,
    ) -> int: ...
    def linear(
        self,
        x: int,
        weight: Array,
        bias: Floats | None = None,
        activation: Activation = ...,
        gate: int | None = None,
        residual: int | None = None,
        scales: Floats | None = None,
        centre: Floats | None = None,
        damping: Floats | None = None,
        input_floor: float | None = None,
        keep: Callable[[Array], Array] | None = None,
    ) -> int:
        """`keep` copies the packed weights to where they are to stay."""
    def norm(
        self, x: int, weight: Floats, bias: Floats | None, epsilon: float, rms: bool, /
    ) -> int: ...
    def add(self, x: int, residual: int, /) -> int: ...
    def concat(self, parts: Sequence[int], /) -> int: ...
    def lstm(self, gates: int, forward: Floats, backward: Floats, /) -> int:
        """`gates` has the inputs' share of both directions' gates. The weights are the states'."""
    def rotate(self, x: int, rope_cache: Floats, /) -> int: ...
    def attend(
        self,
        q: int,
        k: int,
        v: int,
        heads: int,
        window: int | None = None,
        causal: bool = False,
        skips_marked: bool = False,
        may_round: bool = False,
        bias: Floats | None = None,
        buckets: NDArray[np.int32] | None = None,
        bucket_keys: Floats | None = None,
        bucket_queries: Floats | None = None,
    ) -> int: ...
    def attend_folded(
        self, q: int, x: int, heads: int, key: Floats, value: Floats, value_bias: Floats | None, /
    ) -> int: ...
    def pick(self, x: int, /) -> int: ...
    def pool(self, x: int, modes: Sequence[Pooling], skips_marked: bool, /) -> int: ...
    def splade(
        self,
        x: int,
        sums: bool,
        logs: int,
        weight: Array,
        bias: Floats | None = None,
        scales: Floats | None = None,
        centre: Floats | None = None,
        damping: Floats | None = None,
        input_floor: float | None = None,
        keep: Callable[[Array], Array] | None = None,
    ) -> int: ...
    def normalize(self, x: int, /) -> int: ...
    def neighbours(self, x: int, size: int, /) -> int: ...
    def run(self, batch: Batch, pool: Pool | None = None) -> Floats:
        """The last value that was recorded. It runs without the GIL."""

    def profile(self, batch: Batch, /) -> dict[str, float]:
        """The seconds of one run, by the kind of step."""
