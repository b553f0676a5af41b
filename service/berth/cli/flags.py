"""Turns declared options into typer's flags."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass, replace
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from berth.errors import flag_of
from berth.options import Option, option_in, set_parameters, setting, variable_of

DEFAULT_REPO = Path("model_repo")

Repo = Annotated[Path, setting("Options", "The model repository.", metavar="DIR")]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command for typer, with a flag for each parameter that has an `Option`.

    A parameter that is a dataclass stands for its fields. Its `group`, if it has one, is their
    heading in `--help`.
    """
    own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def grouping(**given: Any) -> None:
        command(**{p.name: _value(p.name, p.annotation, given) for p in own})

    set_parameters(grouping, [f for p in own for f in _flags(p.name, p.annotation, p.default)])
    return grouping


def add_flags(command: Callable[..., None], options: type) -> None:
    """Replaces a command's `**flags` with the fields of a pydantic model that have an `Option`.

    Typer only parses them, and gives None for one that is left out. The model has the defaults
    and the checks, which a plan and a call from Python need too.
    """
    *own, _ = inspect.signature(command).parameters.values()
    flags = []
    for parameter in inspect.signature(options).parameters.values():
        if option := option_in(parameter.annotation):
            declared = get_args(parameter.annotation)[0]
            kind = next((k for k in (bool, int, float) if declared in (k, k | None)), str)
            default = parameter.empty if parameter.default is parameter.empty else None
            flags.append(parameter.replace(annotation=Annotated[kind, option], default=default))
    positional = [p for p in own if p.kind is not Parameter.KEYWORD_ONLY]
    set_parameters(command, [*positional, *flags, *own[len(positional) :]])


def _flags(name: str, annotation: Any, default: Any, group: str = "") -> Iterator[Parameter]:
    if isinstance(annotation, type) and is_dataclass(annotation):
        for member in inspect.signature(annotation).parameters.values():
            default = getattr(annotation, member.name, None)  # None where a factory makes it.
            group = getattr(annotation, "group", "")
            yield from _flags(member.name, member.annotation, default, group)
        return
    if option := option_in(annotation):
        flag = _flag(name, replace(option, group=group or option.group))
        annotation = Annotated[get_args(annotation)[0] | None, flag]
    yield Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flag(name: str, option: Option) -> Any:
    return typer.Option(
        option.flag or flag_of(name),
        help=option.help,
        rich_help_panel=option.group,
        metavar=option.metavar,
        min=option.min,
        max=option.max,
        envvar=variable_of(name) if option.has_variable else None,
    )


def _value(name: str, annotation: Any, given: dict[str, Any]) -> Any:
    if not (isinstance(annotation, type) and is_dataclass(annotation)):
        return given[name]
    members = inspect.signature(annotation).parameters.values()
    values = {member.name: _value(member.name, member.annotation, given) for member in members}
    return annotation(**{name: value for name, value in values.items() if value is not None})
