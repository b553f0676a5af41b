"""Finds the tokens that a model's head reads, for runtimes that do not run the ONNX graph."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from berth.model.spec import Head
from berth.tokenization.batch import TokenBatch
from berth.tokenization.tokenizer import Integers


@dataclass(frozen=True)
class Picker:
    """Selects the tokens that a `Head` reads (its picks), without holding the head's weights."""

    picks: str | None
    pad_id: int | None = None

    @classmethod
    def of(cls, head: Head) -> Self:
        return cls(head.picks, head.pad_id)

    def positions(self, batch: TokenBatch) -> tuple[Integers, Integers]:
        """Each pick's position in its own sequence, and how many picks each sequence has."""
        if self.picks == "masks" and batch.mask_positions is not None:
            return batch.mask_positions, batch.mask_counts
        counts = np.ones(len(batch), np.int64)
        if self.picks != "last":
            return 0 * counts, counts
        if self.pad_id is None:
            return batch.lengths - 1, counts
        starts = batch.cu_seqlens[:-1]
        positions = np.arange(len(batch.input_ids)) - starts.repeat(batch.lengths)
        return np.maximum.reduceat(positions * (batch.input_ids != self.pad_id), starts), counts
