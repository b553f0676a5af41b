"""The `BERTH_*` variables, which Python's functions honour as the commands do."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError

from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.repository.layout import Repository


class _Variables(BaseModel):
    """Those of `berth predict`, by the names of their settings."""

    backend: str | None = None
    device: str | None = None
    triton_url: str | None = None
    triton_tls: bool | None = None
    triton_ca_file: Path | None = None
    cache_dir: Path | None = None
    threads: PositiveInt | None = None
    max_batch_size: PositiveInt | None = None
    max_batch_tokens: PositiveInt | None = None


def repository_at(repo: str | os.PathLike[str] | None) -> Repository:
    folder = (os.environ.get("BERTH_REPO") or "model_repo") if repo is None else repo
    return Repository(Path(folder).expanduser())


def settings_with(**arguments: Any) -> Settings:
    """An argument that is not None stands before its variable."""
    given = {name: value for name, value in arguments.items() if value is not None}
    unset = _Variables.model_fields.keys() - given.keys()
    texts = {name: text for name in unset if (text := os.environ.get(f"BERTH_{name.upper()}"))}
    try:
        found = _Variables.model_validate(texts).model_dump(exclude_none=True)
    except ValidationError as error:
        fault = BerthError.from_validation(error)
        raise BerthError(f"{fault.reason}.", field=f"BERTH_{fault.field}".upper()) from None
    # What is set for one backend would stop a program that names another.
    backend = (found | given).get("backend", Settings.backend)
    if backend != (os.environ.get("BERTH_BACKEND") or Settings.backend):
        found.pop("device", None)
    if backend != "triton":
        found = {name: value for name, value in found.items() if not name.startswith("triton")}
    return Settings(**found | given)
