"""What the engine needs from a runtime."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Feeds = Mapping[str, NDArray[np.int64]]


class Backend(Protocol):
    @property
    def available(self) -> bool:
        """False while a run would raise `BackendAwayError`."""

    def run(self, feeds: Feeds, *, wide: bool = False) -> Floats:
        """Run one batch and return the graph's output. Several threads may call at once.

        A run takes one core, unless it is `wide`: then the caller has kept the backend's whole
        thread count free for it.
        """
