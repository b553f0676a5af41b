"""The precision gate: a reduced precision is published only if its answers agree with fp32's."""

import logging
import shutil
import time
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from berth.backends import native
from berth.engine.model import LoadedModel
from berth.engine.settings import Settings
from berth.errors import BerthError, ModelFailedError
from berth.exporter.checks.calibration import calibrate
from berth.exporter.checks.recipes import Recipe, recipes_for
from berth.exporter.checks.report import Report
from berth.exporter.checks.sample import Sample, why_proves_nothing
from berth.exporter.checks.serving import KernelsFirst, Runtime
from berth.exporter.checks.verdict import (
    JUDGING,
    Answer,
    Verdict,
    as_answer,
    judge,
    judge_rechecking,
)
from berth.exporter.converters.base import Converter
from berth.model.quantize import Channels, Quantization, Reduced
from berth.repository.layout import DESCRIPTION_FILE, TOKENIZER_FILE, WEIGHTS_FILE, Reference
from berth.repository.manifest import Check, Manifest
from berth.tasks import AnyTask
from berth.tasks.agreement import agreement_of

logger = logging.getLogger(__name__)

_SPEED_ROUNDS = 3
_SPEED_TOKENS = 1000
# Agreement is always checked on ONNX Runtime too, since other machines may serve with it.
_GRAPH_BACKEND = "onnxruntime"


@dataclass(frozen=True)
class Goal:
    precision: Reduced
    min_agreement: float
    recheck: bool = False


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    folder: Path
    verdict: Verdict

    @property
    def cost(self) -> float:
        """The estimated run time, as a share of fp32's.

        Timing it would make exports unrepeatable.
        """
        rechecking = self.verdict.rechecking
        return self.recipe.cost + (rechecking.tokens_run_again if rechecking else 0)


class Gate:
    """Searches for the fastest recipe whose answers agree with fp32's.

    `exact` is the folder of the verified fp32 graph. The candidates are built beside it.
    """

    def __init__(
        self,
        wanted: Reference,
        converter: Converter,
        task: AnyTask,
        manifest: Manifest,
        exact: Path,
        sample: Sample,
        goal: Goal,
    ) -> None:
        self._wanted, self._converter, self._task, self._goal = wanted, converter, task, goal
        self._manifest, self._exact_folder, self._sample = manifest, exact, sample
        self._reduced = manifest.model_copy(update={"precision": goal.precision})
        self._inputs = [as_answer(item, with_margin=goal.recheck) for item in sample.judging]
        self._report = Report(wanted.name, task, goal.precision, goal.min_agreement, sample.is_own)

    def fastest_to_pass(self) -> tuple[Candidate, Check]:
        name, precision, count = self._wanted.name, self._goal.precision, len(self._inputs)
        logger.info("%s: judging %s against fp32 on %d rows", name, precision, count)
        with closing(Runtime(self._wanted, KernelsFirst())) as runtime:
            # The fp32 model is opened twice, so that it is not in memory during the search.
            exact = partial(runtime.open, self._exact_folder, self._manifest)
            expected = runtime.answer(exact(), self._inputs)
            judged = expected[JUDGING] if self._goal.recheck else expected
            self._check_sample([answer.result for answer in judged])
            best = self._search(runtime, expected)
            speed_up = self._speed_up(runtime, exact(), runtime.open(best.folder, self._reduced))
        size, exact_size = (
            (folder / WEIGHTS_FILE).stat().st_size for folder in (best.folder, self._exact_folder)
        )
        return best, self._report.passed(best.recipe, best.verdict, speed_up, size, exact_size)

    def _check_sample(self, results: list[Any]) -> None:
        goal, why = self._goal, why_proves_nothing(self._task, results, self._goal.min_agreement)
        # Only int8 needs a varied sample. fp16's rounding changes only near ties, and its overflow
        # shows on any sample.
        if why and goal.precision == "int8" and goal.min_agreement > 0:
            sample = "--validate file" if self._sample.is_own else "built-in sample"
            raise BerthError(
                f"on the {sample}, fp32 {why}, so agreement with it would prove nothing. Give "
                "--validate a file of your own texts, with enough of each kind of answer. "
                "--min-agreement 0 publishes int8 without this check."
            )
        self._report.warn_about_sample(len(results), why)

    def _search(self, runtime: Runtime, expected: list[Answer]) -> Candidate:
        best: Candidate | None = None
        most = 0.0
        has_description = (self._exact_folder / DESCRIPTION_FILE).exists()
        for recipe in recipes_for(self._goal.precision, has_description=has_description):
            if best and best.cost <= recipe.cost:
                break
            folder = self._build(recipe)
            new = Candidate(recipe, folder, self._judge(runtime, folder, expected))
            most, loser = max(most, new.verdict.agreement), folder
            if not new.verdict.agreements or new.verdict.agreement < self._goal.min_agreement:
                self._report.too_few(recipe, new.verdict)
            elif not best:
                best = new
                continue
            elif new.cost < best.cost:
                best, loser = new, best.folder
            shutil.rmtree(loser)
        if not best:
            raise BerthError(
                f"{self._goal.precision} matched at most {most:.2%} of fp32's "
                f"{agreement_of(self._task).on}, and --min-agreement is "
                f"{self._goal.min_agreement:g}, so nothing was published. "
                "Export in fp32, or lower --min-agreement."
            )
        if (rechecking := best.verdict.rechecking) and best.cost >= 1:
            raise BerthError(
                f"--recheck would run {rechecking.tokens_run_again:.0%} of the tokens again, which "
                "is no faster than fp32, so nothing was published. Export in fp32, or in int8 "
                "without --recheck."
            )
        return best

    def _build(self, recipe: Recipe) -> Path:
        folder = self._exact_folder.with_name(recipe.name)
        folder.mkdir()
        shutil.copy(self._exact_folder / TOKENIZER_FILE, folder)
        seen = self._channels if recipe.smoothed else None
        int16 = native.has_int16_attention()  # Enable it only if the gate can test it here.
        quantization = Quantization(self._goal.precision, recipe.roles, seen, int16)
        self._converter.write(folder, self._manifest, quantization)
        return folder

    def _judge(self, runtime: Runtime, folder: Path, expected: list[Answer]) -> Verdict:
        answers: dict[str, list[Answer]] = {}

        def answer_on(runtime: Runtime) -> None:
            model = runtime.open(folder, self._reduced)
            answers[model.backend_name] = runtime.answer(model, self._inputs)

        try:
            answer_on(runtime)
            if _GRAPH_BACKEND not in answers:
                with closing(Runtime(self._wanted, Settings(backend=_GRAPH_BACKEND))) as other:
                    answer_on(other)
        except ModelFailedError:  # fp16 can overflow.
            return Verdict({}, len(expected))
        return (judge_rechecking if self._goal.recheck else judge)(self._task, expected, answers)

    def _speed_up(self, runtime: Runtime, exact: LoadedModel, reduced: LoadedModel) -> float:
        """Times fp32 against the reduced precision in interleaved rounds.

        Returns the median ratio.
        """
        tokens = np.cumsum([sum(map(len, encoded.rows)) for encoded in self._inputs])
        inputs = self._inputs[: np.searchsorted(tokens, _SPEED_TOKENS) + 1]

        def seconds(model: LoadedModel) -> float:
            started = time.perf_counter()
            runtime.answer(model, inputs)
            return time.perf_counter() - started

        return median(seconds(exact) / seconds(reduced) for _ in range(_SPEED_ROUNDS))

    @cached_property
    def _channels(self) -> dict[str, Channels]:
        scratch, inputs = self._exact_folder.with_name("calibration"), self._sample.calibration
        return calibrate(self._converter, self._manifest, self._task.tensorizer, inputs, scratch)
