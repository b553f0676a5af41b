"""Reduced precision is published only if the task's own answers agree with fp32's."""

import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, Literal

import numpy as np

from berth.backends.onnx_runtime import CpuBackend, OnnxRuntime, open_session
from berth.backends.padded import PaddedSession
from berth.engine.job import Job
from berth.engine.metrics import Metrics
from berth.engine.model import LoadedModel, load_tensorizer
from berth.engine.scheduler import Scheduler
from berth.engine.settings import Settings
from berth.errors import BerthError, ModelFailedError
from berth.exporter.checks.recipes import RECIPES
from berth.exporter.checks.sample import Sample
from berth.exporter.converters.base import Converter
from berth.model.quantize import Channels, Quantization
from berth.repository.layout import GRAPH_FILE, TOKENIZER_FILE, WEIGHTS_FILE, Reference
from berth.repository.manifest import Check, Manifest
from berth.tasks.base import Encoded

logger = logging.getLogger(__name__)

_SPEED_ROUNDS = 3
_SPEED_TOKENS = 1000


class Gate:
    """`exact` is the folder of the verified fp32 graph. Other graphs are built beside it."""

    def __init__(
        self,
        wanted: Reference,
        converter: Converter,
        manifest: Manifest,
        exact: Path,
        sample: Sample,
        min_agreement: float | None,
    ) -> None:
        self._wanted, self._name = wanted, wanted.name
        self._converter, self._manifest, self._sample = converter, manifest, sample
        self._tensorizer = load_tensorizer(exact, manifest)
        self._backend = CpuBackend(Settings())
        self._exact_folder, self._exact_session = exact, self._open(exact)
        self._exact = self._load(self._exact_session)
        self._min_agreement = (
            self._exact.task.min_agreement if min_agreement is None else min_agreement
        )

    def first_to_pass(self, precision: Literal["fp16", "int8"]) -> tuple[Path, Check]:
        """The folder of the reduced graph, and what was measured."""
        task, judging = self._exact.task, self._sample.judging
        logger.info("%s: judging %s against fp32 on %d rows", self._name, precision, len(judging))
        expected = self._answer(self._exact, judging)
        self._warn_about_sample(expected)
        calibrate, best = cache(self._calibrate), 0.0
        folder = self._exact_folder.with_name(precision)
        for recipe in RECIPES[precision]:
            folder.mkdir()
            shutil.copy(self._exact_folder / TOKENIZER_FILE, folder)
            seen = calibrate() if recipe.smoothed else None
            self._converter.write(
                folder, self._manifest, Quantization(precision, recipe.roles, seen)
            )
            model = self._load(self._open(folder))
            try:
                agreement = task.agreement(expected, self._answer(model, judging))
            except ModelFailedError:  # fp16 can overflow.
                agreement = 0.0
            outcome = f"{precision} ({recipe.name}): {agreement:.2%} the same {task.agreement_on}"
            if agreement >= self._min_agreement:
                return folder, self._report(outcome, recipe.name, agreement, model, folder)
            logger.info("%s: %s, which is too few", self._name, outcome)
            best = max(best, agreement)
            shutil.rmtree(folder)
        raise BerthError(
            f"{precision} kept at best {best:.2%} of fp32's {task.agreement_on}, and "
            f"--min-agreement is {self._min_agreement:g}, so nothing was published. "
            "Export in fp32, or lower --min-agreement."
        )

    def _report(
        self, outcome: str, recipe: str, agreement: float, model: LoadedModel, folder: Path
    ) -> Check:
        speed_up = self._speed_up(model)
        size, exact_size = ((f / WEIGHTS_FILE).stat().st_size for f in (folder, self._exact_folder))
        logger.info(
            f"{self._name}: {outcome}, {speed_up:.2f}x as fast on this CPU, "
            f"{size / 1e6:.0f} MB in place of {exact_size / 1e6:.0f} MB"
        )
        return Check(
            name="agreement",
            measured={
                "agreement": agreement,
                "min_agreement": self._min_agreement,
                "recipe": recipe,
                "rows": len(self._sample.judging),
                "sample": "own" if self._sample.is_own else "built-in",
                "speed_up": speed_up,
                "bytes": size,
                "fp32_bytes": exact_size,
            },
        )

    def _warn_about_sample(self, expected: list[Any]) -> None:
        if warning := self._exact.task.sample_warning(expected):
            logger.warning("%s: fp32 %s, so this shows little.", self._name, warning)
        if not self._sample.is_own:
            logger.warning(
                "%s: the sample is built-in English text, not your own. Give --validate FILE.",
                self._name,
            )
        # The rule of three: n correct rows show an error rate below 3/n, at 95% confidence.
        needed = round(3 / max(1 - self._min_agreement, 1e-4))
        if len(self._sample.judging) < needed:
            logger.warning(
                "%s: the sample is too small to be sure of %g agreement. That takes %d rows.",
                self._name,
                self._min_agreement,
                needed,
            )

    def _open(self, folder: Path) -> PaddedSession:
        return PaddedSession(OnnxRuntime(folder / GRAPH_FILE), self._manifest, self._tensorizer)

    def _load(self, session: PaddedSession) -> LoadedModel:
        return LoadedModel(self._wanted, self._manifest, self._tensorizer, session, self._backend)

    def _answer(self, model: LoadedModel, inputs: Sequence[Encoded[Any]]) -> list[Any]:
        scheduler = Scheduler(
            cores=self._backend.slots, wide_cores=1, max_wait=np.inf, metrics=Metrics()
        )
        with closing(scheduler):
            scheduler.submit(model, job := Job(inputs))
            return job.future.result()

    def _speed_up(self, model: LoadedModel) -> float:
        """The median of interleaved rounds."""
        tokens = np.cumsum([sum(map(len, encoded.rows)) for encoded in self._sample.judging])
        inputs = self._sample.judging[: np.searchsorted(tokens, _SPEED_TOKENS) + 1]

        def seconds(model: LoadedModel) -> float:
            started = time.perf_counter()
            self._answer(model, inputs)
            return time.perf_counter() - started

        return median(seconds(self._exact) / seconds(model) for _ in range(_SPEED_ROUNDS))

    def _calibrate(self) -> dict[str, Channels]:
        folder = self._exact_folder.with_name("calibration")
        folder.mkdir()
        self._converter.write(folder, self._manifest, calibrating=True)
        session = open_session(folder / GRAPH_FILE, self._backend.wide_threads)
        own_output = self._manifest.outputs[0].name
        names = [output.name for output in session.get_outputs() if output.name != own_output]
        feeds = self._exact_session.feeds
        runs = [
            session.run(names, feeds(encoded.rows[:1])[0]) for encoded in self._sample.calibration
        ]
        shutil.rmtree(folder)
        return {name: Channels.merged(seen) for name, *seen in zip(names, *runs, strict=True)}
