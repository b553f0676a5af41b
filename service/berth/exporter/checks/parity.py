"""The checks that a graph must pass before it is published."""

import logging
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from berth.backends.base import Floats
from berth.backends.cores import usable_cores
from berth.backends.onnx_runtime import OnnxRuntime
from berth.backends.padded import GraphRunner, PaddedSession, unpadded
from berth.backends.probes import record_probe, relative_error, replay_probes
from berth.engine.model import load_tensorizer
from berth.errors import BerthError, first_line
from berth.exporter.checks.tokenizer import TextReference, side_rows
from berth.exporter.converters.base import Converter, Original
from berth.exporter.onnx import tensorrt_plan
from berth.repository.layout import GRAPH_FILE, WEIGHTS_FILE, Reference
from berth.repository.manifest import Check, Limits, Manifest, Probe
from berth.tokenization.tensorizer import Tensorizer, TokenSequence, pack

logger = logging.getLogger(__name__)

# Tolerances are relative to the largest logit. Rounding errors are a hundred times smaller than
# this, and a wrong graph's errors are far larger.
_TRANSFORMERS_TOLERANCE = 5e-4
# Reduced precision can turn a difference in the last bit into a whole quantization step.
_RAGGED_TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 1e-4, "int8": 2e-2}

# Never change these: versions are compared by their probes, in repository/vector_spaces.py.
_TEXTS = [
    ("The ferry left at dawn, and nobody on the quay was sorry to see it go.", None),
    ("Where is the key?", "The key is under the mat, beside 3 old boots."),
    ("Très bien!", None),
]
_QUERY = "Where is the key?"
_FILLER = "Every tide brings 12 new boats into the old harbour. "
# transformers' memory grows as the square of the length.
_LONGEST_COMPARED = 1024
# In bytes. A server opens two sessions, each with a copy of the weights. A graph that is larger
# than this is checked with one session, to save memory.
_LARGE_WEIGHTS = 1024**3


def verify(wanted: Reference, folder: Path, manifest: Manifest, converter: Converter) -> Manifest:
    """Check the files as a server would load them. Returns `manifest` with the outcome."""
    logger.info("%s: checking lengths and batching in %s", wanted, manifest.precision)
    info, is_exact = converter.info, manifest.precision == "fp32"
    # Loading takes the most memory, so it comes before the graph's weights are read.
    original = converter.original() if is_exact else None
    is_large = (folder / WEIGHTS_FILE).stat().st_size > _LARGE_WEIGHTS
    runner = OnnxRuntime(folder / GRAPH_FILE, usable_cores(), lean=is_large)
    manifest = manifest.model_copy(deep=True)

    def up_to(length: int | None) -> tuple[Manifest, Verifier]:
        cut = manifest.model_copy(deep=True)
        cut.limits.max_length = min(cut.limits.max_length, length or cut.limits.max_length)
        return cut, Verifier(cut, load_tensorizer(folder, cut), runner)

    if is_exact and (manifest.limits.fixed_length or not info.must_ignore_padding):
        manifest.limits.paddable = _is_paddable(manifest.limits, up_to(None)[1])
    cut, verifier = up_to(info.longest_checked)
    # Only fp32 is compared with transformers. A reduced precision inherits that result.
    inherited = [check for check in manifest.checks if check.name in ("tokenizer", "transformers")]
    manifest.checks, manifest.probes = [*verifier.check_graph(), *inherited], verifier.probes()
    if original:
        logger.info("%s: comparing with transformers", wanted)
        if cut.limits.max_length > _LONGEST_COMPARED:
            cut, verifier = up_to(_LONGEST_COMPARED)
        manifest.checks.append(
            verifier.check_against_transformers(original, TextReference(info, cut))
        )
    return manifest


def check_plan(wanted: Reference, folder: Path, manifest: Manifest) -> Check:
    """Builds the TensorRT engine beside the graph, and runs the same checks on it."""
    if manifest.limits != Limits(max_length=manifest.limits.max_length):
        raise BerthError("--target tensorrt needs a graph that takes padded batches of any shape.")
    logger.info("%s: building and checking the TensorRT plan, which can take minutes", wanted)
    with tensorrt_plan.build_plan(folder, manifest) as runner:
        verifier = Verifier(manifest, load_tensorizer(folder, manifest), runner)
        verifier.check_graph()
        replay_probes(verifier.session, manifest)
    return Check(name="tensorrt_plan", measured=dict(tensorrt_plan.built_with()))


def _is_paddable(limits: Limits, verifier: "Verifier") -> bool:
    if verifier.ignores_padding():
        return True
    if limits.fixed_length:
        raise BerthError(
            "the graph has a fixed length, and padding changes its output, so nothing was "
            "published. Export it with a dynamic length, or check --inputs and the pad token."
        )
    logger.warning("Padding changes the output, so only rows of one length will share a batch.")
    return False


class Verifier:
    def __init__(self, manifest: Manifest, tensorizer: Tensorizer, runner: GraphRunner) -> None:
        self._manifest, self._tensorizer, self._runner = manifest, tensorizer, runner
        # With no buckets, so that a lone row has no padding.
        self.session = PaddedSession(runner, manifest, tensorizer, buckets=())
        self._ragged = [self._row(*texts) for texts in _TEXTS]
        if not manifest.limits.paddable:  # Only rows of one length will share a batch.
            self._ragged += [self._row(text, tokens=4) for text, _ in _TEXTS]
        self._sides = side_rows(manifest, tensorizer, _QUERY)
        self._prompted: list[TokenSequence] = []
        if manifest.vectors and manifest.vectors.skips_prompt:
            self._prompted = [row := self._row(_QUERY)]
            row.token_type_ids[: len(row) // 2] = 1
        self._marked = [*self._sides.values(), *self._prompted]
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
            record_probe(self._runner, self.session.feeds(pack(batch))[0])
            for rows in filter(None, (self._ragged, self._marked))
            for batch in self._batches(rows)
        ]

    def _row(
        self, text: str, text_pair: str | None = None, tokens: int | None = None
    ) -> TokenSequence:
        row = self._tensorizer.encode(text, text_pair)
        if tokens:
            row = self._tensorizer.fit(self._tensorizer.tokenize(text)[:tokens])
        if self._manifest.vectors and self._manifest.vectors.marks_tokens:
            row.token_type_ids[:] = 0  # A pair's second segment would be taken for marks.
        if any(spec.name == "mask_positions" for spec in self._manifest.inputs):
            row.mask_positions = list(range(1, len(row), max(8, len(row) // 3)))
            if self._manifest.spans:  # The first position is a label, and the others are words.
                row.token_type_ids = (row.positions > 1).astype(np.int64)
            else:
                row.ids[row.mask_positions] = self._manifest.special_tokens.require_mask()
        return row

    def _batches(self, rows: Sequence[TokenSequence]) -> list[list[TokenSequence]]:
        limits = self._manifest.limits
        step = limits.fixed_batch or len(rows)
        mixable = [list(same) for _, same in groupby(rows, lambda row: limits.paddable or len(row))]
        return [same[at : at + step] for same in mixable for at in range(0, len(same), step)]

    def _run(self, rows: Sequence[TokenSequence]) -> list[Floats]:
        """Runs as a server does: a lone sequence on all cores, and a batch on one."""
        outputs, per_sequence = [], self._manifest.has_output_per_sequence
        for batch in map(pack, self._batches(rows)):
            output = self.session.run(batch, intra_op=len(rows) == 1)
            outputs += batch.split(output, per_sequence=per_sequence)
        return outputs

    def _measure_padding(self) -> dict[str, float]:
        """Counts the sequences whose output changes with padding.

        A fixed-length graph pads even a lone sequence, so for such a graph this changes the content
        of the padding instead.
        """
        rows = [*self._ragged, self._shortest]
        padding = PaddedSession(
            self._runner, self._manifest, self._tensorizer, [max(map(len, rows))]
        )
        words = self._longest.ids
        second_segment = self._row("a", "a").token_type_ids.max()
        errors = []
        for batch in (pack([row]) for row in rows):
            plain, padded = self.session.feeds(batch)[0], dict(padding.feeds(batch)[0])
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
                unpadded(batch, self._runner.run(feeds)) for feeds in (padded, plain)
            )
            errors.append(relative_error(actual, expected))
        return {"seen": sum(error > _RAGGED_TOLERANCE["fp32"] for error in errors)}

    def _run_alone(self, row: TokenSequence) -> dict[str, float]:
        if not np.isfinite(self._run([row])[0]).all():
            raise BerthError("the output is NaN or infinite")
        return {"tokens": len(row)}

    def _compare_batch_with_rows(self) -> dict[str, float]:
        rows = [*self._ragged, *self._marked, self._shortest]
        alone = [self._run([row])[0] for row in rows]
        measured = _compare(self._run(rows), alone, _RAGGED_TOLERANCE[self._manifest.precision])
        if measured["error"] > _RAGGED_TOLERANCE["fp32"]:
            logger.warning(
                "On this machine, batching changes the logits by up to %.2g of the largest logit.",
                measured["error"],
            )
        return measured

    def _compare_with_transformers(
        self, original: Original, texts: TextReference
    ) -> dict[str, float]:
        """Compares Berth's outputs with transformers'. Each tokenizes the raw texts by itself."""
        *_, too_long = texts.long_inputs()
        actual, expected = [], []
        # The tokenizer check covered all the texts, so three are enough here. The last is a pair,
        # if the task takes pairs.
        short = list(texts.short_inputs())
        for inputs in ([short[0], short[len(short) // 2], short[-1]], [too_long]):
            rows = [self._row(*pair) for pair in inputs]
            actual += self._run(rows)
            for pair, row in zip(inputs, rows, strict=True):
                expected.append(original.run(texts.feeds(*pair, masks=row.mask_positions))[0])
        for side, row in self._sides.items():
            actual += self._run([row])
            expected.append(original.run(texts.side_feeds(_QUERY, side))[0])
        for row in self._prompted:
            actual += self._run([row])
            marks = {"token_type_ids": row.token_type_ids[None]}
            expected.append(original.run({**texts.feeds(_QUERY, None), **marks})[0])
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
