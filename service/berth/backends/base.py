"""What the engine needs from a backend: a `TokenBatch` in, and an array out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

import numpy as np
from numpy.typing import NDArray

from berth.backends.settings import BackendSettings
from berth.extras import is_installed, missing_extra
from berth.repository.contents import Contents
from berth.repository.layout import Reference
from berth.repository.manifest import Manifest
from berth.tokenization.batch import TokenBatch
from berth.tokenization.tensorizer import Tensorizer

Floats = NDArray[np.float32]
Feeds = Mapping[str, NDArray[np.int64]]

# One short text cannot keep more cores than this busy.
_MAX_INTRA_OP_THREADS = 8


class DeviceLostError(Exception):
    """No run can succeed until the process is restarted."""


@dataclass(frozen=True)
class Version:
    """What a backend opens."""

    reference: Reference
    manifest: Manifest
    tensorizer: Tensorizer
    contents: Contents
    """Its verified files. A remote backend gets no graph and no weights."""
    max_masks: int
    """The most that a row will have."""
    open_shared: Callable[[], int] | None = None
    """Opens a file in memory, which is the same for this version in each of a server's workers."""


@dataclass(frozen=True)
class Padding:
    """How a batch is padded, beyond each row to the longest."""

    lengths: Sequence[int] = ()
    """To the first of these that holds it."""
    rows: int | None = None
    """To this many rows."""
    masks: int | None = None
    """To this many masks. A row that has more takes several runs."""


class Session(ABC):
    """One version, loaded by a backend."""

    padding: Padding | None = None
    """Set by a session whose matmuls run on padding, so that the scheduler charges for it."""
    max_rows: int | None = None
    """Of a batch, if it takes no more."""
    backend: str = ""
    """The name of the backend that runs it, where that is not the one in the settings."""

    @property
    def available(self) -> bool:
        """False while a run would raise `BackendUnavailableError`."""
        return True

    @abstractmethod
    def run(self, batch: TokenBatch, *, intra_op: bool = False) -> Floats:
        """`[sequences, width]`, `[tokens, width]` or `[masks, width]`, by the model's head.

        For a batch with a `top_k` it may return `[masks, 2, top_k or more]`: the best tokens' ids,
        best first, and their probabilities.

        Several threads may call at once. A run takes one core, unless it is `intra_op`: then the
        caller has kept the backend's `intra_op_threads` free for it.
        """


class Backend(ABC):
    """One for all of an engine's models. Its constructor raises if it cannot run here.

    The defaults suit a backend that computes on this process's cores.
    """

    batch_rows = 64
    """The default of `--max-batch-size`."""
    batch_tokens = 512
    """The default of `--max-batch-tokens`. On a core, a larger batch is no faster per token."""
    runs_int8 = True
    """Without it, a version that holds both precisions is served in fp32 alone."""
    runs_in_caller = False
    """Whether a one-core run is all on the calling thread, and so has that thread's priority."""

    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings
        self.max_batch_size = settings.max_batch_size or self.batch_rows
        self.max_batch_tokens = settings.max_batch_tokens or self.batch_tokens
        self.slots = settings.threads
        """How many batches run at once."""
        self.intra_op_threads = min(settings.threads, _MAX_INTRA_OP_THREADS)
        """How many slots an intra-op run takes. With 1 there are none."""

    @abstractmethod
    def open(self, version: Version) -> Session: ...

    def memory_factors(self, manifest: Manifest) -> tuple[float, float]:
        """The memory that a version takes, loaded and while it loads, over its files' size."""
        return (2.2, 3.2) if manifest.precision in ("fp16", "bf16") else (1.5, 2.6)

    def close(self) -> None:  # noqa: B027  Most hold nothing to close.
        """Called once no session runs any more."""


def start_backend(settings: BackendSettings) -> Backend:
    if (extra := settings.registration.extra) and not is_installed(extra):
        raise missing_extra(extra, f"--backend is {settings.backend}")
    backend: Backend = resolve_name(settings.backend_class)(settings)
    return backend
