"""Outputs that export stores and loading replays, so that a faulty model does not serve."""

import numpy as np

from berth.backends.base import Backend, Feeds, Floats
from berth.errors import BerthError
from berth.repository.manifest import Manifest, Probe

_STORED_VALUES = 64
# Other CPUs round differently, and in int8 one rounding can move a value by a whole step.
_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "int8": 1e-1}


def record_probe(backend: Backend, feeds: Feeds) -> Probe:
    output = backend.run(feeds)
    meaningful = np.ones(output.shape, bool)
    if output.ndim == 3 and "mask_positions" not in feeds:
        meaningful[feeds["attention_mask"] == 0] = False  # One output per token, padding included.
    indices = np.flatnonzero(meaningful)
    chosen = indices[np.linspace(0, len(indices) - 1, min(len(indices), _STORED_VALUES), dtype=int)]
    return Probe(
        inputs={name: tensor.tolist() for name, tensor in feeds.items()},
        indices=chosen.tolist(),
        values=output.ravel()[chosen].tolist(),
    )


def probe_feeds(probe: Probe) -> Feeds:
    return {name: np.array(rows, np.int64) for name, rows in probe.inputs.items()}


def replay_probes(backend: Backend, manifest: Manifest, *, wide: bool = False) -> None:
    tolerance = _TOLERANCE.get(manifest.precision)
    if tolerance is None:
        raise BerthError(f"this Berth does not know precision {manifest.precision}. Upgrade it.")
    for probe in manifest.probes:
        output = backend.run(probe_feeds(probe), wide=wide).ravel()
        error = relative_error(output[probe.indices], np.array(probe.values, np.float32))
        if not error <= tolerance:
            raise BerthError(
                f"its outputs here differ from those stored at export by {error:.2g}, and "
                f"{manifest.precision} allows {tolerance:g}. Remove it, and export it here."
            )


def relative_error(actual: Floats, expected: Floats) -> float:
    """The largest difference, as a share of the largest expected value (at least 1)."""
    return float(np.abs(actual - expected).max() / max(1.0, np.abs(expected).max()))
