"""Times runtimes against each other, and remembers the winner for this kind of CPU and model."""

import hashlib
import platform
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from itertools import count
from pathlib import Path

import numpy as np
from filelock import FileLock

from berth import __version__
from berth.backends.probes import batch_of
from berth.repository.manifest import Manifest
from berth.tokenization.batch import TokenBatch, cumulative

_FEWEST_ROUNDS = 3
# Another process's race takes seconds, but it must load the model in each runtime too.
_LOCK_SECONDS = 300
# The keys in /proc/cpuinfo that identify an x86 or Arm CPU.
_CPU_KEYS = ("model name", "flags", "CPU implementer", "CPU part", "Features")


def sample_batch(manifest: Manifest, lengths: Sequence[int]) -> TokenBatch:
    """Builds sequences of these lengths from the tokens of the version's first probe."""
    stored = batch_of(manifest.probes[0].inputs)
    cut = np.minimum(lengths, manifest.limits.max_length)
    ids, cu_seqlens = np.resize(stored.input_ids, cut.sum()), cumulative(cut)
    if stored.mask_positions is None:
        return TokenBatch(ids, cu_seqlens)
    if not manifest.spans:
        return TokenBatch(ids, cu_seqlens, None, np.ones_like(cut), np.arange(len(cut) + 1))
    # GLiNER reads nearly every token.
    words = np.concatenate([np.arange(length) for length in cut])
    return TokenBatch(ids, cu_seqlens, np.ones_like(ids), words, cu_seqlens)


def interleaved(
    runs: Mapping[str, Callable[[], object]], seconds: float, most_rounds: int | None = None
) -> dict[str, list[float]]:
    """Times the runs in alternating rounds, after a warm-up, for about `seconds` in all."""
    for run in runs.values():
        run()
    times: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + seconds
    for done in count(1):
        for name in list(runs)[:: 1 if done % 2 else -1]:
            begun = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - begun)
        if done == most_rounds or (done >= _FEWEST_ROUNDS and time.perf_counter() > end):
            break
    return times


class RememberedRace:
    """The cached fastest runtime on this CPU, for one architecture, size and precision."""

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
        self._path.write_text(winner, encoding="utf-8")

    def alone(self) -> FileLock:
        """A lock that keeps other workers waiting, so that they neither disturb nor repeat a race.

        Taking it raises `OSError` if the cache is read-only, or if the wait is too long.
        """
        return FileLock(self._path.parent / "lock", timeout=_LOCK_SECONDS)


@cache
def cpu_name() -> str:
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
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
