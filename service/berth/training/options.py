"""What the user asks of one run. `berth --help` reads this module, so its imports are light."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, field_validator, model_validator

from berth.exporter.options import SHORTEST_LIMIT, Names, PathLike
from berth.options import Option
from berth.tasks import TASKS, AnyTask, heads

HELD_OUT_SHARE = 0.1
EPOCHS = 3.0
LEARNING_RATE = 5e-5

_tuning = partial(Option, group="Hyperparameters")


class TrainOptions(BaseModel):
    """The options that, with the source and the data, determine the trained model."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True
    )

    task: Annotated[
        str,
        Option(
            "The task to train for: classification, regression, token_classification, "
            "question_answering or fill_mask."
        ),
    ]
    labels: Annotated[
        Names,
        Option(
            "The class or tag names, in the order of the file's labels 0, 1 and so on. "
            "Default: the file's own labels.",
            metavar="A,B",
        ),
    ] = None
    multi_label: Annotated[
        bool, Option("Multi-label classification: a row has any number of labels.")
    ] = False
    random_head: Annotated[
        bool,
        _tuning(
            "Start a new classifier with random weights on the first token, instead of "
            "fitting it to the frozen encoder first."
        ),
    ] = False
    max_length: Annotated[
        int | None,
        _tuning(
            "The most tokens that the model reads at once. Default: 512, or the model's "
            "limit if lower."
        ),
        Field(ge=SHORTEST_LIMIT),
    ] = None
    epochs: Annotated[
        float | None, _tuning(f"Passes over the training data. Default: {EPOCHS:g}."), Field(gt=0)
    ] = None
    batch_size: Annotated[
        int | None,
        _tuning("Rows in a training batch. Default: 16, or fewer for long rows."),
        Field(ge=1),
    ] = None
    learning_rate: Annotated[
        float | None,
        _tuning(f"The peak learning rate. Default: {LEARNING_RATE:g}."),
        Field(gt=0, le=1),
    ] = None
    seed: Annotated[
        int,
        _tuning(
            "The random seed for the held-out split, the new head, the row order and the masks. "
            "Default: 0."
        ),
        Field(ge=0, lt=2**32),
    ] = 0

    def resolved(self) -> dict[str, Any]:
        """These options, with the values that a run takes for those that are left out."""
        given = self.model_dump(include=set(TrainOptions.model_fields))
        learning_rate = self.learning_rate or LEARNING_RATE
        return given | {"epochs": self.epochs or EPOCHS, "learning_rate": learning_rate}

    @property
    def kind(self) -> type[AnyTask]:
        return TASKS[self.task]

    @property
    def is_tagger(self) -> bool:
        return self.kind.head is heads.TOKEN

    @field_validator("task", mode="before")
    @classmethod
    def _check_task(cls, task: object) -> object:
        from berth.evaluation.scorers import SCORERS
        from berth.training.featurizers import FEATURIZERS

        trainable = [name for name in SCORERS if TASKS[name].head in FEATURIZERS]
        if task not in trainable:
            *others, last = map(repr, trainable)
            raise ValueError(f"Input should be {', '.join(others)} or {last}")
        return task

    @field_validator("labels", mode="before")
    @classmethod
    def _as_list(cls, labels: object) -> object:
        """Takes any collection of names, such as an array or a dict's keys."""
        return (
            list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else labels
        )

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        from berth.evaluation.labels import Labels

        if not self.kind.has_labels and (self.labels is not None or self.multi_label):
            raise ValueError(f"--labels and --multi-label are for classification, not {self.task}")
        if self.is_tagger and self.multi_label:
            raise ValueError("--multi-label is for classification. A tagger gives a word one tag")
        for place, name in enumerate(names := self.labels or []):
            if not name.strip() or Labels(names[:place]).knows(name):
                raise ValueError("--labels: each label needs a name of its own")
        return self


class RunOptions(TrainOptions):
    """All of a run's options. The fields with an `Option` are the flags of `berth train`."""

    output: Annotated[
        PathLike, Option("A new folder for the checkpoint.", metavar="DIR"), SkipValidation
    ]
    resume: Annotated[bool, Option("Resume the interrupted run in --output.")] = False
    name: Annotated[str | None, Option("Export the result under this name.")] = None
    stage: Annotated[
        bool, Option("Publish the version without making it live. See berth promote.")
    ] = False
    # A caller in Python passes these through to the Trainer.
    optimizer: SkipValidation[Callable[[Any], Any] | None] = None
    callbacks: SkipValidation[Sequence[Any]] = ()
    data_collator: SkipValidation[Callable[[Any], Any] | None] = None
    arguments: SkipValidation[Mapping[str, Any] | None] = None
