"""Times runtimes against each other, and remembers the winner for this kind of CPU and model."""

import hashlib
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from itertools import count
from pathlib import Path

import numpy as np
from filelock import FileLock

from berth import __version__
from berth.backends.probes import batch_of
from berth.repository.manifest import Manifest
from berth.tokenization.batch import TokenBatch

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50
# Another process's race takes seconds, but it must load the model in each runtime too.
_LOCK_SECONDS = 300
# Of /proc/cpuinfo, for x86 and for Arm.
_CPU_KEYS = ("model name", "flags", "CPU implementer", "CPU part", "Features")


def sample_batch(manifest: Manifest, rows: int, length: int) -> TokenBatch:
    """Rows of one length, of the tokens that export stored with the version."""
    stored = batch_of(manifest.probes[0].inputs)
    length = min(length, manifest.limits.max_length)
    ids, bounds = np.resize(stored.input_ids, rows * length), np.arange(rows + 1)
    if stored.mask_positions is None:
        return TokenBatch(ids, bounds * length)
    if not manifest.spans:
        return TokenBatch(ids, bounds * length, None, np.ones(rows, np.int64), bounds)
    # GLiNER reads nearly every token.
    words = np.tile(np.arange(length), rows)
    return TokenBatch(ids, bounds * length, np.ones_like(ids), words, bounds * length)


def interleaved(runs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """Each run's times, after a warm-up, in rounds that take about `seconds` in all."""
    for run in runs.values():
        run()
    times: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + seconds
    for done in count(1):
        for name in list(runs)[:: 1 if done % 2 else -1]:
            begun = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - begun)
        if done >= _MOST_ROUNDS or (done >= _FEWEST_ROUNDS and time.perf_counter() > end):
            break
    return times


class RememberedRace:
    """The winner among some runtimes, for models of one architecture, size and precision."""

    def __init__(self, cache_dir: Path, manifest: Manifest, runtimes: Sequence[str]) -> None:
        model = manifest.architecture, manifest.attention_length, manifest.task, manifest.precision
        key = repr((cpu_name(), _cpu_features(), _releases(), model, runtimes))
        self._path = cache_dir / "races" / hashlib.sha256(key.encode()).hexdigest()[:32]
        self._runtimes = runtimes

    @property
    def winner(self) -> str | None:
        with suppress(OSError, ValueError):
            if (name := self._path.read_text(encoding="utf-8")) in self._runtimes:
                return name
        return None

    def remember(self, winner: str) -> None:
        with suppress(OSError):  # With a read-only cache, each start races again.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(winner, encoding="utf-8")

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps a server's other workers waiting, so that they neither disturb nor repeat it."""
        with ExitStack() as stack:
            with suppress(OSError):  # A timeout is one too.
                stack.enter_context(FileLock(self._path.parent / "lock", timeout=_LOCK_SECONDS))
            yield


def cpu_name() -> str:
    return _cpu_features().get("model name") or platform.machine()


@cache
def _cpu_features() -> dict[str, str]:
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text(encoding="utf-8").partition("\n\n")[0]
        lines = (line.partition(":") for line in first.splitlines())
        return {key.strip(): value.strip() for key, _, value in lines if key.strip() in _CPU_KEYS}
    return {}


@cache
def _releases() -> list[str]:
    installed = packages_distributions()
    names = (name for module in ("onnxruntime", "openvino") for name in installed.get(module, ()))
    return [__version__, *sorted(map(version, names))]
