"""What Berth adds to the Trainer's loop."""

import logging
import time
from datetime import timedelta
from typing import Any

from transformers import TrainerCallback

from berth.training.run_folder import RunFolder
from berth.training.training_set import TrainingSet, check_finite

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_SAVES = 120


class Progress(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started = self._shown = time.monotonic()
        self._first_step = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES
        if is_due or state.global_step in (self._first_step + 1, state.max_steps):
            control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if (loss := given["logs"].get("loss")) is None:
            return
        check_finite(loss)
        self._shown = time.monotonic()
        pace = (self._shown - self._started) / (state.global_step - self._first_step)
        left = timedelta(seconds=round(pace * (state.max_steps - state.global_step)))
        logger.info(
            "Step %d of %d, epoch %.1f: loss %.4g, %s left",
            state.global_step,
            state.max_steps,
            state.epoch,
            loss,
            left,
        )


class Saving(TrainerCallback):
    """Saves a checkpoint by elapsed time, since an epoch may take a second or a day."""

    def __init__(self, output: RunFolder) -> None:
        self._output, self._saved = output, time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if time.monotonic() - self._saved >= _SECONDS_BETWEEN_SAVES:
            # Logging checks the loss, so a model that has diverged is not saved.
            control.should_log = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._output.mark_saved(state.global_step)
        self._saved = time.monotonic()


class Epochs(TrainerCallback):
    def __init__(self, dataset: TrainingSet) -> None:
        self._dataset = dataset

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._dataset.epoch = int(state.epoch or 0)
