"""What the precision gate prints, and records in the manifest."""

import logging
from dataclasses import asdict, dataclass

from pydantic import JsonValue

from berth.exporter.checks.close_calls import CONFIDENCE
from berth.exporter.checks.recipes import Recipe
from berth.exporter.checks.verdict import Verdict
from berth.repository.manifest import Check
from berth.tasks import AnyTask
from berth.tasks.agreement import agreement_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    name: str
    task: AnyTask
    precision: str
    min_agreement: float
    is_own_sample: bool

    def warn_about_sample(self, rows: int, weakness: str | None) -> None:
        if weakness:
            logger.warning(
                "%s: on this sample, fp32 %s, so agreement with fp32 proves little.",
                self.name,
                weakness,
            )
        if not self.is_own_sample:
            logger.warning(
                "%s: the sample is built-in English text, not your own. Give --validate FILE.",
                self.name,
            )
        # The rule of three: n correct rows show an error rate below 3/n, at 95% confidence.
        needed = round(3 / max(1 - self.min_agreement, 1e-4))
        if rows < needed:
            logger.warning(
                "%s: the sample is too small to be sure of %g agreement. "
                "That needs %d rows to measure agreement on, and the sample gives %d.",
                *(self.name, self.min_agreement, needed, rows),
            )

    def too_few(self, recipe: Recipe, verdict: Verdict) -> None:
        logger.info("%s, which is below --min-agreement", self._outcome(recipe, verdict))

    def passed(
        self, recipe: Recipe, verdict: Verdict, speed_up: float, size: int, exact_size: int
    ) -> Check:
        """Logs the recipe that passed, and returns the check for the manifest.

        `speed_up` is that of the reduced precision alone, without rechecking.
        """
        measured: dict[str, JsonValue] = {
            "agreement": verdict.agreement,
            "min_agreement": self.min_agreement,
            "backend": next(iter(verdict.agreements)),
            "by_backend": dict(verdict.agreements),
            "recipe": recipe.name,
            "rows": verdict.rows,
            "sample": "own" if self.is_own_sample else "built-in",
            "speed_up": speed_up,
            "bytes": size,
            "fp32_bytes": exact_size,
        }
        outcome, sizes = self._outcome(recipe, verdict), (size / 1e6, exact_size / 1e6)
        if not (again := verdict.rechecking):
            message = "%s, %.2fx as fast on this CPU, %.0f MB in place of %.0f MB"
            logger.info(message, outcome, speed_up, *sizes)
            return Check(name="agreement", measured=measured)
        # Estimate the overall speed-up. The timed rows are too few to have a typical share of close
        # calls.
        overall = 1 / (1 / speed_up + again.tokens_run_again)
        logger.info(
            f"{outcome}, where int8 alone has {again.int8_agreement:.2%}. At {CONFIDENCE:.0%} "
            f"confidence, at least {again.lower_bound:.2%} of such inputs get fp32's answer "
            f"({verdict.rows} rows)"
        )
        logger.info(
            f"{self.name}: with a margin threshold of {again.threshold:.2f} (calibrated on "
            f"{again.threshold_rows} other rows), --recheck runs {again.inputs_run_again:.1%} of "
            "the inputs again in fp32. That is about "
            f"{overall:.2f}x as fast as fp32 on this CPU, and int8 alone is {speed_up:.2f}x. "
            f"The version stores {sizes[0]:.0f} MB in int8 and {sizes[1]:.0f} MB in fp32"
        )
        measured |= {"speed_up": overall, "int8_speed_up": speed_up, **asdict(again)}
        return Check(name="agreement", measured=measured)

    def _outcome(self, recipe: Recipe, verdict: Verdict) -> str:
        how = f"{recipe.name}, rechecked" if verdict.rechecking else recipe.name
        outcome = f"{verdict.agreement:.2%} the same {agreement_of(self.task).on}"
        if len(verdict.agreements) > 1:
            each = (f"{share:.2%} on {name}" for name, share in verdict.agreements.items())
            outcome += f" ({', '.join(each)})"
        return f"{self.name}: {self.precision} ({how}): {outcome}"
