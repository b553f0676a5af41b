"""Declares an option: `name: Annotated[type, Option(...)] = default`, where its value is held.

Its flag, `BERTH_*` variable, plan key and keyword argument all take that name.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, get_args


@dataclass(frozen=True)
class Option:
    help: str
    _: KW_ONLY
    group: str = "Options"
    """The heading under which `--help` lists the option."""
    metavar: str | None = None
    min: float | None = None
    max: float | None = None
    flag: str | None = None
    """Only for a flag that is not spelled like the name."""
    has_variable: bool = False


def setting(group: str, help: str, **details: Any) -> Option:
    """An option that a `BERTH_*` environment variable can also set."""
    return Option(help, group=group, has_variable=True, **details)


def option_in(annotation: Any) -> Option | None:
    return next((part for part in get_args(annotation) if isinstance(part, Option)), None)


def set_parameters(function: Callable[..., Any], parameters: Sequence[inspect.Parameter]) -> None:
    """Change the signature that `inspect`, `help` and typer see."""
    signature = inspect.signature(function).replace(parameters=parameters)
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    function.__annotations__["return"] = signature.return_annotation


def variable_of(name: str) -> str:
    return f"BERTH_{name.upper()}"
