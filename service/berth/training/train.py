"""`berth.train`. All that needs no model is checked here, before torch is imported."""

import logging
from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from berth.errors import BerthError, invalid, under_flag
from berth.exporter.sources.locating import locate
from berth.extras import is_installed, missing_extra
from berth.library.exporting import export
from berth.repository.layout import check_name
from berth.training import defaults
from berth.training.corpus import read_corpus
from berth.training.options import Data, TrainerExtras, TrainOptions
from berth.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


def train(
    source: str | PathLike[str],
    data: Data,
    *,
    task: str,
    output: str | PathLike[str],
    held_out: Data | float = defaults.HELD_OUT_SHARE,
    labels: Sequence[str] | None = None,
    multi_label: bool = False,
    max_length: int | None = None,
    epochs: float = defaults.EPOCHS,
    batch_size: int | None = None,
    learning_rate: float = defaults.LEARNING_RATE,
    seed: int = 0,
    resume: bool = False,
    name: str | None = None,
    repo: str | PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    optimizer: Callable[[Any], Any] | None = None,
    callbacks: Sequence[Any] = (),
    data_collator: Callable[[Any], Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Fine-tune `source` into the folder `output`, and return the report of the run.

    `data` and `held_out` are files, or rows as dicts. A dataset whose rows have `input_ids` goes
    to transformers' Trainer as it is, with `data_collator` if there is one. So do `callbacks`,
    what `optimizer` makes of the model, and `arguments`, which are `TrainingArguments` by name.
    The rest are the flags of `berth train`.
    """
    if not is_installed("torch", "accelerate"):
        raise missing_extra("torch", "training runs on torch")
    try:
        options = TrainOptions.model_validate(
            {
                "task": task,
                "labels": labels,
                "multi_label": multi_label,
                "max_length": max_length,
                "epochs": epochs,
                "batch_size": batch_size,
                "learning_rate": learning_rate,
                "seed": seed,
            }
        )
    except ValidationError as error:
        raise BerthError(f"{under_flag(invalid(error))}.") from error
    if optimizer is not None and not callable(optimizer):
        raise BerthError("optimizer is a function that takes the model and makes the optimizer.")
    if name is not None:
        check_name(name)
    folder = RunFolder(Path(output).expanduser())
    folder.check(resume)
    corpus = read_corpus(data, held_out, options, columns or {})
    if data_collator and corpus.tokenized is None:
        raise BerthError("data_collator is for a dataset whose rows have input_ids.")

    with folder.claim(resume):
        logger.info("Reading %s", source)
        found = locate(fspath(source), as_base=True)
        from berth.training.run import run

        extras = TrainerExtras(optimizer, callbacks, data_collator, arguments or {})
        report = run(*found, corpus, options, extras, folder)
    if name is None:
        return report
    try:
        published = export(folder.folder, repo=repo, name=name, if_changed=resume)
    except BerthError as error:
        raise BerthError(
            f"the model is in {folder.folder}, but its export failed: {error}"
        ) from error
    return report | {"model": published}
