"""Turns declared options into flags."""

import functools
import inspect
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import is_dataclass
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from berth.errors import flag_of
from berth.options import Option, option_in, set_parameters, variable_of

DEFAULT_REPO = Path("model_repo")

Repo = Annotated[
    Path, typer.Option(envvar="BERTH_REPO", metavar="DIR", help="The model repository.")
]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each parameter that is a dataclass, in that parameter's place.

    A parameter or field that is declared with an `Option` is also a `BERTH_*` variable. A field
    with typer's own `Option` is listed in `--help` under its class's `group`.
    """
    own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def grouping(**given: Any) -> None:
        command(**{p.name: _value(p.name, p.annotation, given) for p in own})

    set_parameters(grouping, [f for p in own for f in _flags(p.name, p.annotation, p.default)])
    return grouping


def as_flag(name: str, kind: Any, option: Option, variable: str | None = None) -> Any:
    """The annotation that typer reads."""
    described: dict[str, Any] = dict(vars(option))
    group = described.pop("group")
    flag = typer.Option(flag_of(name), envvar=variable, rich_help_panel=group, **described)
    return Annotated[kind | None, flag]


def _flags(name: str, annotation: Any, default: Any, group: str = "") -> Iterator[Parameter]:
    if isinstance(annotation, type) and is_dataclass(annotation):
        for member in inspect.signature(annotation).parameters.values():
            default = getattr(annotation, member.name, None)  # None where a factory makes it.
            group = getattr(annotation, "group", "")
            yield from _flags(member.name, member.annotation, default, group)
        return
    if option := option_in(annotation):
        annotation = as_flag(name, get_args(annotation)[0], option, variable_of(name))
    elif group:
        kind, info = get_args(annotation)
        info = copy(info)  # Several fields may share it.
        info.rich_help_panel, annotation = group, Annotated[kind, info]
    yield Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _value(name: str, annotation: Any, given: dict[str, Any]) -> Any:
    if not (isinstance(annotation, type) and is_dataclass(annotation)):
        return given[name]
    members = inspect.signature(annotation).parameters.values()
    values = {member.name: _value(member.name, member.annotation, given) for member in members}
    return annotation(**{name: value for name, value in values.items() if value is not None})
