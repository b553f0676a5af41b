"""Brings rows into the shapes that a graph takes: some fix their batch, length or mask count."""

from collections.abc import Sequence

import numpy as np

from berth.backends.base import Backend, Feeds, Floats
from berth.repository.manifest import Limits
from berth.text.tensorizer import Row, Tensorizer


class Shapes:
    def __init__(
        self, limits: Limits, tensorizer: Tensorizer, length_buckets: Sequence[int] = ()
    ) -> None:
        self._tensorizer, self._masks = tensorizer, limits.fixed_masks
        self._lengths = [limits.fixed_length] if limits.fixed_length else length_buckets
        self._batches = [limits.fixed_batch] if limits.fixed_batch else []

    def feeds(self, rows: Sequence[Row]) -> list[Feeds]:
        """Rows with more masks than the graph takes are read again for the rest."""
        feeds = self._tensorizer.tensorize(
            rows, length_buckets=self._lengths, batch_buckets=self._batches
        )
        if not self._masks:
            return [feeds]
        positions = feeds["mask_positions"]
        positions = np.pad(positions, [(0, 0), (0, -positions.shape[1] % self._masks)])
        parts = np.split(positions, positions.shape[1] // self._masks, axis=1)
        return [feeds | {"mask_positions": np.ascontiguousarray(part)} for part in parts]

    def run(self, backend: Backend, rows: Sequence[Row], *, wide: bool = False) -> Floats:
        outputs = [backend.run(feeds, wide=wide)[: len(rows)] for feeds in self.feeds(rows)]
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=1)


def unpadded(row: Row, output: Floats) -> Floats:
    """An output per mask or per token has the batch's padding, where any value may stand."""
    return output[: len(row.mask_positions) or len(row)] if output.ndim == 2 else output
