"""`berth.export`"""

import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, cast, get_args

from pydantic import ValidationError

from berth.errors import BerthError, invalid
from berth.exporter import export as exporter
from berth.exporter.options import ExportArguments, ExportOptions, Names, PathLike
from berth.library.environment import repository_at
from berth.options import option_in, set_parameters

P = ParamSpec("P")


class _Export(Protocol[P]):
    def __call__(self, source: PathLike, *args: P.args, **keywords: P.kwargs) -> str: ...


def _with_keywords_of(arguments: Callable[P, object]) -> Callable[[Callable[..., str]], _Export[P]]:
    """Shows them in place of `**keywords`, to type checkers and to `help`."""

    def decorate(function: Callable[..., str]) -> _Export[P]:
        keywords = [
            p.replace(annotation=get_args(p.annotation)[0]) if option_in(p.annotation) else p
            for p in inspect.signature(arguments).parameters.values()
        ]
        set_parameters(function, [inspect.signature(function).parameters["source"], *keywords])
        return cast(_Export[P], function)

    return decorate


@_with_keywords_of(ExportArguments)
def export(source: PathLike, **keywords: Any) -> str:
    """Add a version of a model to `repo`, as `berth export` does. Returns `NAME@VERSION`."""
    repo, if_changed = keywords.pop("repo", None), keywords.pop("if_changed", False)
    given = {name: _as_in_a_plan(name, value) for name, value in keywords.items()}
    try:
        options = ExportOptions.model_validate({"source": os.fspath(source), **given})
    except ValidationError as error:
        raise invalid(error, BerthError) from None
    return str(exporter.export(repository_at(repo), options, skip_if_current=if_changed))


def _as_in_a_plan(name: str, value: Any) -> Any:
    if not (parameter := inspect.signature(export).parameters.get(name)):
        raise TypeError(f"export() got an unexpected keyword argument {name!r}")
    if parameter.annotation == Names and not isinstance(value, str | None):
        return list(value)
    is_path = parameter.annotation == PathLike | None and isinstance(value, os.PathLike)
    return os.fspath(value) if is_path else value
