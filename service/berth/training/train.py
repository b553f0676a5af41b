"""`berth.train`. All that needs no model is checked here, before torch is imported."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from os import fspath
from pathlib import Path
from typing import Any, ParamSpec, Protocol

from pydantic import SkipValidation, ValidationError

from berth.errors import BerthError, clip, invalid, under_flag
from berth.exporter.defaults import Changes
from berth.exporter.options import Names, PathLike
from berth.exporter.sources.locating import locate
from berth.extras import is_installed, missing_extra
from berth.files.columns import Named
from berth.library.environment import repository_at
from berth.library.exporting import with_keywords
from berth.training.corpus import read_corpus
from berth.training.destination import Destination
from berth.training.options import HELD_OUT_SHARE, RunOptions
from berth.training.run_folder import RunFolder
from berth.training.tables import Data

logger = logging.getLogger(__name__)

P = ParamSpec("P")
Report = dict[str, Any]


class TrainArguments(RunOptions):
    """The keywords of `berth.train`. Those declared here are checked where they are used."""

    held_out: SkipValidation[Data | float] = HELD_OUT_SHARE
    repo: SkipValidation[PathLike | None] = None
    defaults: SkipValidation[Mapping[str, Any] | None] = None
    prompts: SkipValidation[Mapping[str, str | None] | None] = None
    columns: SkipValidation[Named | None] = None
    unlabelled: SkipValidation[Names] = None
    on_trained: SkipValidation[Callable[[Report], object] | None] = None


class _Train(Protocol[P]):
    def __call__(
        self, source: PathLike, data: Data, *args: P.args, **keywords: P.kwargs
    ) -> Report: ...


def _with_keywords_of(arguments: Callable[P, object]) -> Callable[..., _Train[P]]:
    return partial(with_keywords, arguments)


@_with_keywords_of(TrainArguments)
def train(source: PathLike, data: Data, **keywords: Any) -> Report:
    """Fine-tune `source` into the folder `output`, and return the report of the run.

    `data` and `held_out` are files, or rows as dicts. A dataset whose rows have `input_ids` goes
    to transformers' Trainer unchanged, with `data_collator` if there is one. The Trainer also gets
    `callbacks`, the optimizer that `optimizer(model)` returns, and `arguments`, a dict of
    `TrainingArguments`. `on_trained` is called with the report before anything is published.
    The other keywords are the flags of `berth train`.
    """
    if not is_installed("torch", "accelerate"):
        raise missing_extra("torch", "training runs on torch")
    try:
        options = TrainArguments(**keywords)
    except ValidationError as error:
        raise BerthError(f"{under_flag(invalid(error))}.") from error
    if options.optimizer is not None and not callable(options.optimizer):
        raise BerthError(
            "optimizer must be a function that takes the model and returns an optimizer."
        )
    name, stage, defaults, prompts = options.name, options.stage, options.defaults, options.prompts
    for flag, value in {"--stage": stage, "--default": defaults, "--named-prompt": prompts}.items():
        if value and name is None:
            raise BerthError(f"{flag} needs --name.")
    changes = Changes.of(defaults, prompts)
    folder = RunFolder(Path(options.output).expanduser())
    folder.check(options.resume)
    destination = None
    if name is not None:
        destination = Destination(repository_at(options.repo), name, stage, changes)
        destination.check(folder.folder)
    corpus = read_corpus(data, options.held_out, options, options.columns or {}, options.unlabelled)
    if options.data_collator and corpus.tokenized is None:
        raise BerthError("data_collator is for a dataset whose rows have input_ids.")

    with folder.claim(options.resume):
        logger.info("Reading %s", source)
        found = locate(fspath(source), as_base=True)
        from berth.training.run import run

        report = run(*found, corpus, options, folder, destination)
    if options.on_trained:
        options.on_trained(report)
    if options.is_tagger and not report["after"]["f1"]:
        logger.warning(
            "The tagger got no held-out entity right. A new head needs many steps: add rows, or "
            "raise --epochs or --learning-rate."
        )
    elif never := report.get("never_predicted"):
        logger.warning(
            "The model never predicted %s. Add rows of each, or merge it with another label.",
            clip(", ".join(map(repr, never)), 300),
        )
    if not destination:
        return report
    return report | {"model": destination.publish(folder.folder, if_changed=options.resume)}
