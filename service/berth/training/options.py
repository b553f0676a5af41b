"""What the user asks of one run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from berth.evaluation.labels import Labels
from berth.evaluation.scorers import SCORERS
from berth.exporter.options import SHORTEST_LIMIT
from berth.files.reading import DataFile
from berth.tasks import TASKS, AnyTask
from berth.training.featurizers import FEATURIZERS

Data = str | PathLike[str] | DataFile | Iterable[Mapping[str, Any]]


class TrainOptions(BaseModel):
    """With the source and the data, these decide the result."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    task: str
    labels: list[str] | None = None
    multi_label: bool = False
    random_head: bool = False
    max_length: int | None = Field(None, ge=SHORTEST_LIMIT)
    epochs: float = Field(gt=0)
    batch_size: int | None = Field(None, ge=1)
    learning_rate: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**32)
    keep_best: bool = Field(False, exclude=True)
    """Whether the fitted head on the frozen encoder is saved, if it beats the fine-tuned model."""

    @property
    def kind(self) -> type[AnyTask]:
        return TASKS[self.task]

    @field_validator("task", mode="before")
    @classmethod
    def _check_task(cls, task: object) -> object:
        trainable = [name for name in SCORERS if TASKS[name].head in FEATURIZERS]
        if task not in trainable:
            *others, last = map(repr, trainable)
            raise ValueError(f"Input should be {', '.join(others)} or {last}")
        return task

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if not self.kind.has_labels and (self.labels is not None or self.multi_label):
            raise ValueError(f"--labels and --multi-label are for classification, not {self.task}")
        for place, name in enumerate(names := self.labels or []):
            if not name.strip() or Labels(names[:place]).knows(name):
                raise ValueError("--labels: each label needs a name of its own")
        return self


@dataclass(frozen=True)
class TrainerExtras:
    """What a caller in Python passes through to the Trainer."""

    optimizer: Callable[[Any], Any] | None
    callbacks: Sequence[Any]
    data_collator: Callable[[Any], Any] | None
    arguments: Mapping[str, Any]
