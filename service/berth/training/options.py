"""What the user asks of one run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from berth.evaluation.labels import Labels
from berth.exporter.options import SHORTEST_LIMIT
from berth.files.reading import DataFile

Data = str | PathLike[str] | DataFile | Iterable[Mapping[str, Any]]


class TrainOptions(BaseModel):
    """With the source and the data, these decide the result."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    task: Literal["classification", "regression", "question_answering", "fill_mask"]
    labels: list[str] | None = None
    multi_label: bool = False
    max_length: int | None = Field(None, ge=SHORTEST_LIMIT)
    epochs: float = Field(gt=0)
    batch_size: int | None = Field(None, ge=1)
    learning_rate: float = Field(gt=0, le=1)
    seed: int = Field(ge=0, lt=2**32)

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.task != "classification" and (self.labels is not None or self.multi_label):
            raise ValueError(f"--labels and --multi-label are for classification, not {self.task}")
        for place, name in enumerate(names := self.labels or []):
            if not name.strip() or Labels(names[:place]).knows(name):
                raise ValueError("--labels: each label needs a name of its own")
        return self


@dataclass(frozen=True)
class Handed:
    """What a caller in Python hands through to the Trainer."""

    optimizer: Callable[[Any], Any] | None
    callbacks: Sequence[Any]
    data_collator: Callable[[Any], Any] | None
    arguments: Mapping[str, Any]
