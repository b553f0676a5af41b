"""The adapter for runtimes that run the ONNX graph, whose inputs and output are padded tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from berth.backends.base import Feeds, Floats, Padding, Session
from berth.backends.profiles import length_buckets
from berth.repository.manifest import Manifest
from berth.tokenization.batch import TokenBatch
from berth.tokenization.tensorizer import Tensorizer


class GraphRunner(ABC):
    """Like a `Session`, but on the graph's own tensors."""

    @property
    def available(self) -> bool:
        return True

    @abstractmethod
    def run(self, feeds: Feeds, *, intra_op: bool = False) -> Floats: ...


class PaddedSession(Session):
    def __init__(
        self,
        runner: GraphRunner,
        manifest: Manifest,
        tensorizer: Tensorizer,
        buckets: Sequence[int] | None = None,
    ) -> None:
        """`buckets` are lengths to pad to. By default only a graph for TensorRT has any."""
        self.runner, self._tensorizer, limits = runner, tensorizer, manifest.limits
        if buckets is None:
            buckets = length_buckets(limits.max_length) if manifest.target == "tensorrt" else ()
        lengths = [limits.fixed_length] if limits.fixed_length else buckets
        self._shape = Padding(lengths, limits.fixed_batch, limits.fixed_masks)
        # The unpadded layout drops the padding again before its first matmul.
        self.padding = None if manifest.layout == "unpadded" else self._shape

    @property
    def available(self) -> bool:
        return self.runner.available

    def run(self, batch: TokenBatch, *, intra_op: bool = False) -> Floats:
        parts = [self.runner.run(feeds, intra_op=intra_op) for feeds in self.feeds(batch)]
        return unpadded(batch, parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1))

    def feeds(self, batch: TokenBatch) -> list[Feeds]:
        """The inputs of each run."""
        shape = self._shape
        feeds = self._tensorizer.tensorize(
            batch, length_buckets=shape.lengths, batch_buckets=[shape.rows] if shape.rows else ()
        )
        if not shape.masks:
            return [feeds]
        positions = feeds["mask_positions"]
        positions = np.pad(positions, [(0, 0), (0, -positions.shape[1] % shape.masks)])
        parts = np.split(positions, positions.shape[1] // shape.masks, axis=1)
        return [feeds | {"mask_positions": np.ascontiguousarray(part)} for part in parts]


def unpadded(batch: TokenBatch, output: Floats) -> Floats:
    """Strips the padding from a graph's output. Padded positions may hold any value."""
    output = output[: len(batch)]
    if output.ndim == 2:
        return output
    counts = batch.lengths if batch.mask_positions is None else batch.mask_counts
    real: Floats = output[np.arange(output.shape[1]) < counts[:, None]]
    return real
