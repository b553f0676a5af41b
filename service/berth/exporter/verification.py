"""The checks that a graph must pass before it is published."""

import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np

from berth.backends.base import Backend, Floats
from berth.engine.probes import record_probe, relative_error
from berth.errors import BerthError, first_line
from berth.exporter.checkpoint import Checkpoint
from berth.repository.manifest import Check, Manifest, Probe
from berth.text.tensorizer import Row, Tensorizer

logger = logging.getLogger(__name__)

# As shares of the largest logit. Rounding stays a hundred times lower; a wrong graph is far above.
_TRANSFORMERS_TOLERANCE = 5e-4
# Reduced precision can turn a difference in the last bit into one of a whole step.
_RAGGED_TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "int8": 2e-2}

_TEXTS = [
    ("The ferry left at dawn, and nobody on the quay was sorry to see it go.", None),
    ("Where is the key?", "The key is under the mat, beside 3 old boots."),
    ("Très bien!", None),
]
_FILLER = "Every tide brings 12 new boats into the old harbour. "


class Verifier:
    def __init__(self, manifest: Manifest, tensorizer: Tensorizer, backend: Backend) -> None:
        self._manifest, self._tensorizer, self._backend = manifest, tensorizer, backend
        self._ragged = [self._row(*texts) for texts in _TEXTS]
        self._shortest = self._row("")
        self._longest = self._row(_FILLER * tensorizer.max_length)

    def check_graph(self) -> list[Check]:
        return [
            _check("shortest_length", lambda: self._run_alone(self._shortest)),
            _check("longest_length", lambda: self._run_alone(self._longest)),
            _check("ragged_batch", self._compare_batch_with_rows),
        ]

    def check_against_transformers(self, checkpoint: Checkpoint) -> Check:
        return _check("transformers", lambda: self._compare_with_transformers(checkpoint))

    def probes(self) -> list[Probe]:
        return [record_probe(self._backend, self._tensorizer.tensorize(self._ragged))]

    def _row(self, text: str, text_pair: str | None = None) -> Row:
        row = self._tensorizer.numberize(text, text_pair)
        if self._manifest.task == "fill_mask":
            row.mask_positions = list(range(1, len(row), max(8, len(row) // 3)))
            row.ids[row.mask_positions] = self._manifest.special_tokens.require_mask()
        return row

    def _run(self, rows: Sequence[Row]) -> list[Floats]:
        """As a server does: a lone row wide, a batch on one core."""
        outputs = self._backend.run(self._tensorizer.tensorize(rows), wide=len(rows) == 1)
        return [self._unpadded(row, output) for row, output in zip(rows, outputs, strict=True)]

    def _unpadded(self, row: Row, output: Floats) -> Floats:
        axis = self._manifest.outputs[0].shape[1]
        return output[: {"sequence": len(row), "masks": len(row.mask_positions)}.get(str(axis))]

    def _run_alone(self, row: Row) -> dict[str, float]:
        if not np.isfinite(self._run([row])[0]).all():
            raise BerthError("the output is NaN or infinite")
        return {"tokens": len(row)}

    def _compare_batch_with_rows(self) -> dict[str, float]:
        rows = [*self._ragged, self._shortest]
        alone = [self._run([row])[0] for row in rows]
        measured = _compare(self._run(rows), alone, _RAGGED_TOLERANCE[self._manifest.precision])
        if measured["error"] > _RAGGED_TOLERANCE["fp32"]:
            logger.warning(
                "Here, batch neighbours move logits by %.2g of the largest.", measured["error"]
            )
        return measured

    def _compare_with_transformers(self, checkpoint: Checkpoint) -> dict[str, float]:
        from berth.exporter.reference import TransformersModel  # Needs torch, which is optional.

        reference = TransformersModel(checkpoint, self._manifest.task)
        actual = [*self._run(self._ragged), *self._run([self._longest])]
        expected = [
            reference.run(self._tensorizer.tensorize([row]))[0]
            for row in [*self._ragged, self._longest]
        ]
        return _compare(actual, expected, _TRANSFORMERS_TOLERANCE)


def torch_is_installed() -> bool:
    return find_spec("torch") is not None


def _check(name: str, measure: Callable[[], dict[str, float]]) -> Check:
    try:
        return Check(name=name, measured=dict(measure()))
    except Exception as error:
        raise BerthError(
            f"the {name} check failed, so nothing was published: {first_line(error)}"
        ) from error


def _compare(actual: list[Floats], expected: list[Floats], tolerance: float) -> dict[str, float]:
    error = relative_error(np.concatenate(actual, axis=None), np.concatenate(expected, axis=None))
    if not error <= tolerance:
        raise BerthError(f"outputs differ by {error:.2g}, and the limit is {tolerance:g}")
    return {"error": error, "tolerance": tolerance}
