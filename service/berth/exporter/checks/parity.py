"""The checks that a graph must pass before it is published."""

import logging
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from berth.backends.base import Backend, Floats
from berth.engine.probes import record_probe, relative_error
from berth.engine.shapes import Shapes
from berth.errors import BerthError, first_line
from berth.exporter.checks.tokenizer import TextReference
from berth.exporter.converters.base import Original
from berth.exporter.tensors import OUTPUT_AXES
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
        self._shapes = Shapes(manifest.limits, tensorizer)
        self._ragged = [self._row(*texts) for texts in _TEXTS]
        if not manifest.limits.paddable:  # Only rows of one length will share a batch.
            self._ragged += [self._row(text, tokens=4) for text, _ in _TEXTS]
        self._shortest = self._row("")
        self._longest = self._row(_FILLER * tensorizer.max_length)

    def check_graph(self) -> list[Check]:
        return [
            _check("shortest_length", lambda: self._run_alone(self._shortest)),
            _check("longest_length", lambda: self._run_alone(self._longest)),
            _check("ragged_batch", self._compare_batch_with_rows),
        ]

    def check_against_transformers(self, original: Original, texts: TextReference) -> Check:
        return _check("transformers", lambda: self._compare_with_transformers(original, texts))

    def ignores_padding(self) -> bool:
        """Whether a row gives the same output in a ragged batch as it does alone."""
        return _check("ragged_batch", self._measure_padding).measured["seen"] == 0

    def probes(self) -> list[Probe]:
        return [
            record_probe(self._backend, self._shapes.feeds(batch)[0])
            for batch in self._batches(self._ragged)
        ]

    def _row(self, text: str, text_pair: str | None = None, tokens: int | None = None) -> Row:
        row = self._tensorizer.numberize(text, text_pair)
        if tokens:
            row = self._tensorizer.fit(self._tensorizer.tokenize(text)[:tokens])
        if self._manifest.task == "fill_mask":
            row.mask_positions = list(range(1, len(row), max(8, len(row) // 3)))
            row.ids[row.mask_positions] = self._manifest.special_tokens.require_mask()
        return row

    def _batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        limits = self._manifest.limits
        step = limits.fixed_batch or len(rows)
        mixable = [list(same) for _, same in groupby(rows, lambda row: limits.paddable or len(row))]
        return [same[at : at + step] for same in mixable for at in range(0, len(same), step)]

    def _run(self, rows: Sequence[Row]) -> list[Floats]:
        """As a server does: a lone row wide, a batch on one core."""
        outputs = [
            output
            for batch in self._batches(rows)
            for output in self._shapes.run(self._backend, batch, wide=len(rows) == 1)
        ]
        return [self._unpadded(row, output) for row, output in zip(rows, outputs, strict=True)]

    def _unpadded(self, row: Row, output: Floats) -> Floats:
        axis = OUTPUT_AXES[self._manifest.task][-1]
        return output[: {"sequence": len(row), "masks": len(row.mask_positions)}.get(axis)]

    def _measure_padding(self) -> dict[str, float]:
        """A row of fixed length is padded even alone, so there the padding's content is changed."""
        rows = [*self._ragged, self._shortest]
        shapes = Shapes(self._manifest.limits, self._tensorizer, [max(map(len, rows))])
        words = self._longest.ids
        second_segment = self._row("a", "a").segments.max()
        errors = []
        for row in rows:
            plain, padded = self._shapes.feeds([row])[0], dict(shapes.feeds([row])[0])
            if self._manifest.limits.fixed_length:
                real = plain["attention_mask"] == 1
                padded["input_ids"] = np.where(
                    real, plain["input_ids"], np.resize(words, real.shape)
                )
                if "token_type_ids" in plain:
                    padded["token_type_ids"] = np.where(
                        real, plain["token_type_ids"], second_segment
                    )
            actual, expected = (
                self._unpadded(row, self._backend.run(feeds)[0]) for feeds in (padded, plain)
            )
            errors.append(relative_error(actual, expected))
        return {"seen": sum(error > _RAGGED_TOLERANCE["fp32"] for error in errors)}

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

    def _compare_with_transformers(
        self, original: Original, texts: TextReference
    ) -> dict[str, float]:
        """Each side starts from the raw texts."""
        *_, too_long = texts.long_inputs()
        actual, expected = [], []
        for inputs in (list(texts.short_inputs()), [too_long]):
            rows = [self._row(*pair) for pair in inputs]
            actual += self._run(rows)
            for pair, row in zip(inputs, rows, strict=True):
                expected.append(original.run(texts.feeds(*pair, masks=row.mask_positions))[0])
        return _compare(actual, expected, _TRANSFORMERS_TOLERANCE)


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
