"""`TokenBatch`: many sequences in flat arrays, as the scheduler and every backend take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from berth.tokenization.tokenizer import Integers


@dataclass(frozen=True, slots=True)
class TokenBatch:
    """Sequences end to end, special tokens included, with no padding."""

    input_ids: Integers
    cu_seqlens: Integers
    """Where each sequence starts, and where the last one ends."""
    token_type_ids: Integers | None = None
    """None if every token is of type 0."""
    mask_positions: Integers | None = None
    """For fill-mask: the positions to read, each counted from the start of its own sequence."""
    cu_masks: Integers | None = None
    """As `cu_seqlens`, into `mask_positions`."""
    top_k: int = 0
    """If not 0, only this many of each mask's best tokens are needed."""

    def __len__(self) -> int:
        return len(self.cu_seqlens) - 1

    @property
    def lengths(self) -> Integers:
        return self.cu_seqlens[1:] - self.cu_seqlens[:-1]

    @property
    def mask_counts(self) -> Integers:
        if self.cu_masks is None:
            return np.zeros(len(self), np.int64)
        return self.cu_masks[1:] - self.cu_masks[:-1]

    def types(self) -> Integers:
        """`token_type_ids`, with the zeros written out."""
        own = self.token_type_ids
        return np.zeros(len(self.input_ids), np.int64) if own is None else own

    def output_bounds(self, *, per_sequence: bool) -> Integers:
        """Where each sequence's part of a model's output starts, and where the last one ends.

        The output has a line for each sequence, or else for each mask, or else for each token.
        """
        if per_sequence:
            return np.arange(len(self) + 1)
        return self.cu_seqlens if self.cu_masks is None else self.cu_masks

    def split(self, output: NDArray[Any], *, per_sequence: bool) -> list[NDArray[Any]]:
        """A view of a model's output for each sequence."""
        if per_sequence:
            return list(output)
        return [output[a:b] for a, b in pairwise(self.output_bounds(per_sequence=False).tolist())]

    def select(self, indices: Sequence[int] | Integers) -> "TokenBatch":
        """The sequences at `indices`, in that order."""
        if len(indices) == len(self) == 1:
            return self
        chosen = np.asarray(indices, np.int64)
        tokens, cu_seqlens = _gather(self.cu_seqlens, chosen)
        types = None if self.token_type_ids is None else self.token_type_ids[tokens]
        if self.mask_positions is None or self.cu_masks is None:
            return TokenBatch(self.input_ids[tokens], cu_seqlens, types)
        masks, cu_masks = _gather(self.cu_masks, chosen)
        positions = self.mask_positions[masks]
        return TokenBatch(
            self.input_ids[tokens], cu_seqlens, types, positions, cu_masks, self.top_k
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join batches into one. Either all of them have masks, or none has."""
        if len(batches) == 1:
            return batches[0]
        input_ids = np.concatenate([batch.input_ids for batch in batches])
        cu_seqlens = cumulative(np.concatenate([batch.lengths for batch in batches]))
        has_types = any(batch.token_type_ids is not None for batch in batches)
        types = np.concatenate([batch.types() for batch in batches]) if has_types else None
        masks = [batch.mask_positions for batch in batches if batch.mask_positions is not None]
        if not masks:
            return cls(input_ids, cu_seqlens, types)
        cu_masks = cumulative(np.concatenate([batch.mask_counts for batch in batches]))
        top_k = max(b.top_k for b in batches) if all(b.top_k for b in batches) else 0
        return cls(input_ids, cu_seqlens, types, np.concatenate(masks), cu_masks, top_k)


def cumulative(lengths: ArrayLike) -> Integers:
    """0, and then the running totals."""
    counts = np.asarray(lengths)
    totals = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=totals[1:])
    return totals


def finite_sequences(output: NDArray[Any], bounds: Integers) -> NDArray[np.bool_]:
    """For each sequence, whether its part of `output` has no NaN and no infinity."""
    bad_lines = cumulative(~np.isfinite(output).reshape(len(output), -1).all(axis=1))
    finite: NDArray[np.bool_] = bad_lines[bounds[1:]] == bad_lines[bounds[:-1]]
    return finite


def _gather(bounds: Integers, chosen: Integers) -> tuple[Integers, Integers]:
    """The flat indices of the chosen runs' values, and the runs' new bounds."""
    starts = bounds[chosen]
    lengths = bounds[chosen + 1] - starts
    new_bounds = cumulative(lengths)
    return (starts - new_bounds[:-1]).repeat(lengths) + np.arange(new_bounds[-1]), new_bounds
