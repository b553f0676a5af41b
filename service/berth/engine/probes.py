"""Outputs that export stores and loading replays, so that a faulty model does not serve."""

import numpy as np

from berth.backends.base import Backend, Feeds, Floats
from berth.errors import BerthError
from berth.repository.manifest import Manifest, Probe

_STORED_VALUES = 64
# Other CPUs round differently, and in int8 one rounding can move a value by a whole step.
_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "int8": 1e-1}
# An embedding's values are far below 1, so its error is a share of this many times the largest.
_EMBEDDING_SCALE = 3


def record_probe(backend: Backend, feeds: Feeds) -> Probe:
    output = backend.run(feeds)
    meaningful = np.ones(output.shape, bool)
    if output.ndim == 3:  # One output per mask or per token. Both are padded with 0.
        meaningful[feeds.get("mask_positions", feeds["attention_mask"]) == 0] = False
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
        actual = backend.run(probe_feeds(probe), wide=wide).ravel()[probe.indices]
        expected = np.array(probe.values, np.float32)
        # Logits near zero differ by much of their size on another CPU, but do not vanish.
        if expected.any() and not actual.any():
            raise BerthError("its outputs here are all zero. Remove it, and export it here.")
        scale = 1.0
        if manifest.vectors:
            scale = min(scale, _EMBEDDING_SCALE * float(np.abs(expected).max())) or scale
        error = relative_error(actual, expected, scale)
        if not error <= tolerance:
            raise BerthError(
                f"its outputs here differ from those stored at export by {error:.2g}, and "
                f"{manifest.precision} allows {tolerance:g}. Remove it, and export it here."
            )


def relative_error(actual: Floats, expected: Floats, min_scale: float = 1.0) -> float:
    """The largest difference, as a share of the largest expected value or of `min_scale`."""
    return float(np.abs(actual - expected).max() / max(min_scale, np.abs(expected).max()))
