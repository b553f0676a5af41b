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
    """A model version, with everything that a backend needs to load it."""

    reference: Reference
    manifest: Manifest
    tensorizer: Tensorizer
    contents: Contents
    """The version's verified files. A remote backend gets no graph and no weights."""
    max_masks: int
    """The most mask tokens that a sequence can have."""
    open_shared: Callable[[], int] | None = None
    """Opens an in-memory file that all of a server's workers share for this version."""


@dataclass(frozen=True)
class Padding:
    """The padding that a batch gets, in addition to padding each sequence to the longest."""

    lengths: Sequence[int] = ()
    """Length buckets. A batch is padded to the first length that fits it."""
    rows: int | None = None
    """A fixed batch size to pad to."""
    masks: int | None = None
    """A fixed number of masks to pad to. A sequence with more takes several runs."""


class Session(ABC):
    """One version, loaded by a backend."""

    padding: Padding | None = None
    """Set by a session whose matmuls run on padding, so that the scheduler charges for it."""
    max_rows: int | None = None
    """The most sequences in a batch, if the session has a limit of its own."""
    backend: str = ""
    """The backend that runs the session, if it differs from the one in the settings."""

    @property
    def available(self) -> bool:
        """False while a run would raise `BackendUnavailableError`."""
        return True

    @abstractmethod
    def run(self, batch: TokenBatch, *, intra_op: bool = False) -> Floats:
        """Runs a batch. Returns `[n, width]`, where `n` counts its sequences, tokens or masks.

        For a batch with a `top_k` it may return `[masks, 2, top_k or more]`: the best tokens' ids,
        best first, and their probabilities.

        Several threads may call at once. A run takes one core, unless it is `intra_op`: then the
        caller has kept the backend's `intra_op_threads` free for it.
        """


class Backend(ABC):
    """Loads and runs all of an engine's models. The constructor raises if it cannot run here.

    The defaults suit a backend that computes on this process's cores.
    """

    batch_rows = 64
    """The default of `--max-batch-size`."""
    batch_tokens = 512
    """The default of `--max-batch-tokens`. On a core, a larger batch is no faster per token."""
    runs_int8 = True
    """If False, a version that holds both int8 and fp32 is served in fp32 only."""
    runs_in_caller = False
    """Whether a single-core run stays on the calling thread, and so keeps its priority."""

    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings
        self.max_batch_size = settings.max_batch_size or self.batch_rows
        self.max_batch_tokens = settings.max_batch_tokens or self.batch_tokens
        self.slots = settings.threads
        """How many batches run at once."""
        self.intra_op_threads = min(settings.threads, _MAX_INTRA_OP_THREADS)
        """How many slots an intra-op parallel run takes. 1 disables such runs."""

    @abstractmethod
    def open(self, version: Version) -> Session: ...

    def memory_factors(self, manifest: Manifest) -> tuple[float, float]:
        """A version's memory once loaded, and its peak while loading, per byte of its files."""
        return (2.2, 3.2) if manifest.precision in ("fp16", "bf16") else (1.5, 2.6)

    def close(self) -> None:  # noqa: B027  Most hold nothing to close.
        """Called once no session runs any more."""


def start_backend(settings: BackendSettings) -> Backend:
    if (extra := settings.registration.extra) and not is_installed(extra):
        raise missing_extra(extra, f"--backend is {settings.backend}")
    backend: Backend = resolve_name(settings.backend_class)(settings)
    return backend
