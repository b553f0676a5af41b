"""The `BERTH_*` variables, which Python's functions honour as the commands do."""

import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from berth.backends import BACKENDS
from berth.backends.settings import BackendOptions
from berth.engine.settings import Settings
from berth.errors import BerthError, invalid, within_field
from berth.options import option_in, variable_of
from berth.repository.layout import Repository

# On a GPU, `auto` is ONNX Runtime, so BERTH_DEVICE applies to both of these backends.
_SHARE_DEVICES = {"auto", "onnxruntime"}


def repository_at(repo: str | os.PathLike[str] | None) -> Repository:
    folder = (os.environ.get("BERTH_REPO") or "model_repo") if repo is None else repo
    return Repository(Path(folder).expanduser())


def settings_with(**arguments: Any) -> Settings:
    """Builds settings from the `BERTH_*` variables. Arguments override them, unless None."""
    given = {name: value for name, value in arguments.items() if value is not None}
    found = dict(_variables(given))
    # Variables that are meant for one backend must not fail a call that names another.
    backend = (found | given).get("backend", Settings.backend)
    meant_for = os.environ.get("BERTH_BACKEND") or Settings.backend
    if backend != meant_for and {backend, meant_for} != _SHARE_DEVICES:
        found.pop("device", None)
    others = {own for name in BACKENDS.keys() - {backend} for own in BACKENDS[name].settings}
    return Settings(**{name: found[name] for name in found.keys() - others} | given)


def _variables(given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    # pydantic-settings would need every option declared again, on a `BaseSettings` class.
    for field in fields(BackendOptions):
        option, variable = option_in(field.type), variable_of(field.name)
        if option and field.name not in given and os.getenv(variable):
            bounded: Any = Annotated[field.type, Field(ge=option.min, le=option.max)]
            try:
                yield field.name, TypeAdapter(bounded).validate_python(os.environ[variable])
            except ValidationError as error:
                reason = within_field(invalid(error))
                raise BerthError(f"{reason}.", field=variable) from None
