"""Probes: sample outputs stored at export and replayed at load, to catch a faulty model."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from berth.backends.base import Feeds, Floats, Session
from berth.backends.padded import GraphRunner
from berth.errors import BerthError
from berth.repository.manifest import Manifest, Probe
from berth.tokenization.batch import TokenBatch, cumulative

_STORED_VALUES = 64
# Other CPUs round differently, and in int8 one rounding can move a value by a whole step.
_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1, "int8": 1e-1}
# Embedding values are far below 1, so their error is relative to this multiple of the largest.
_EMBEDDING_SCALE = 3


def record_probe(runner: GraphRunner, feeds: Feeds) -> Probe:
    output = runner.run(feeds)
    meaningful = np.ones(output.shape, bool)
    if output.ndim == 3:  # One output per mask or per token. Both are padded with 0.
        meaningful[feeds.get("mask_positions", feeds["attention_mask"]) == 0] = False
    indices = np.flatnonzero(meaningful)
    if np.count_nonzero(output) < output.size / 2:  # Zeros, as in a sparse vector, prove little.
        indices = np.sort(indices[np.argsort(-np.abs(output.ravel()[indices]))[:_STORED_VALUES]])
    chosen = indices[np.linspace(0, len(indices) - 1, min(len(indices), _STORED_VALUES), dtype=int)]
    return Probe(
        inputs={name: tensor.tolist() for name, tensor in feeds.items()},
        indices=chosen.tolist(),
        values=output.ravel()[chosen].tolist(),
    )


def batch_of(inputs: Mapping[str, ArrayLike]) -> TokenBatch:
    """Converts a graph's padded inputs back to a `TokenBatch`.

    Spare mask positions stay, as masks on the first token: Berth 0.1.0 stored their values.
    """
    tensors = {name: np.asarray(tensor, np.int64) for name, tensor in inputs.items()}
    real = tensors["attention_mask"] == 1
    types = tensors["token_type_ids"][real] if "token_type_ids" in tensors else None
    batch = TokenBatch(tensors["input_ids"][real], cumulative(real.sum(axis=1)), types)
    if (masks := tensors.get("mask_positions")) is None:
        return batch
    cu_masks = np.arange(len(masks) + 1) * masks.shape[1]
    return replace(batch, mask_positions=masks.ravel(), cu_masks=cu_masks)


def repadded(inputs: Mapping[str, ArrayLike], output: Floats, manifest: Manifest) -> Floats:
    """A session's output for `batch_of(inputs)`, in the shape that the graph gives it."""
    if manifest.has_output_per_sequence:
        return output
    real = np.asarray(inputs["attention_mask"]) == 1
    if "mask_positions" in inputs:
        return output.reshape(len(real), -1, *output.shape[1:])
    padded = np.zeros((*real.shape, output.shape[-1]), np.float32)
    padded[real] = output
    return padded


def replay_probes(session: Session, manifest: Manifest, *, intra_op: bool = False) -> None:
    tolerance = _TOLERANCE.get(manifest.precision)
    if tolerance is None:
        raise BerthError(f"this Berth does not know precision {manifest.precision}. Upgrade it.")
    for probe in manifest.probes:
        output = session.run(batch_of(probe.inputs), intra_op=intra_op)
        actual = repadded(probe.inputs, output, manifest).ravel()[probe.indices]
        expected = np.array(probe.values, np.float32)
        # Logits near zero differ by much of their size on another CPU, but do not vanish.
        if expected.any() and not actual.any():
            raise BerthError(
                "its outputs here are all zero. Remove the version, and export it on this machine."
            )
        scale = 1.0
        if manifest.vectors:
            scale = min(scale, _EMBEDDING_SCALE * float(np.abs(expected).max())) or scale
        error = relative_error(actual, expected, scale)
        if not error <= tolerance:
            raise BerthError(
                f"its outputs here differ from those stored at export by {error:.2g}, and "
                f"{manifest.precision} allows {tolerance:g}. Remove the version, and export it on "
                "this machine."
            )


def relative_error(actual: Floats, expected: Floats, min_scale: float = 1.0) -> float:
    """The largest difference, as a share of the largest expected value or of `min_scale`."""
    return float(np.abs(actual - expected).max() / max(min_scale, np.abs(expected).max()))
