"""What the user asks of one export: the flags of `berth export`, and the keys of a plan."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from berth.repository.layout import MAX_VERSION, Reference, check_name


def _split_commas(labels: object) -> object:
    return [label.strip() for label in labels.split(",")] if isinstance(labels, str) else labels


class ExportOptions(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
    )

    source: str = Field(min_length=1)
    name: str | None = None
    version: int | None = Field(None, ge=1, le=MAX_VERSION)
    task: str | None = None
    max_length: int | None = Field(None, ge=8)
    labels: Annotated[list[str] | None, BeforeValidator(_split_commas)] = None
    multi_label: bool = False

    @property
    def reference(self) -> Reference:
        """Where the export goes. The name defaults to the last part of the source."""
        folder = Path(self.source).expanduser()
        default = (
            Path(os.path.abspath(folder)).name if folder.is_dir() else self.source.partition("@")[0]
        )
        return Reference(check_name(self.name or default.rpartition("/")[2]), self.version)

    @property
    def settings(self) -> dict[str, JsonValue]:
        """The options that shape the exported files, where they differ from their defaults."""
        return self.model_dump(exclude={"source", "name", "version"}, exclude_defaults=True)
