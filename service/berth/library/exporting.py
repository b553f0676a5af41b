"""`berth.export`"""

import inspect
import os
from collections.abc import Callable
from functools import partial, wraps
from typing import Annotated, Any, ParamSpec, Protocol, get_args, get_origin

from pydantic import ValidationError

from berth.errors import BerthError, invalid
from berth.exporter import export as exporter
from berth.exporter.options import ExportArguments, ExportOptions, Names, PathLike
from berth.library.environment import repository_at
from berth.options import set_parameters

P = ParamSpec("P")


def with_keywords(arguments: Callable[..., object], function: Callable[..., Any]) -> Any:
    """`function`, with the parameters of `arguments` in place of its `**keywords`."""
    *own, _ = inspect.signature(function).parameters.values()
    keywords = [
        p.replace(annotation=get_args(p.annotation)[0])
        if get_origin(p.annotation) is Annotated
        else p
        for p in inspect.signature(arguments).parameters.values()
    ]

    @wraps(function)
    def checked(*values: Any, **named: Any) -> Any:
        inspect.signature(checked).bind(*values, **named)  # Raises TypeError, as any call would.
        return function(*values, **named)

    set_parameters(checked, [*own, *keywords])
    return checked


class _Export(Protocol[P]):
    def __call__(self, source: PathLike, *args: P.args, **keywords: P.kwargs) -> str: ...


def _with_keywords_of(arguments: Callable[P, object]) -> Callable[..., _Export[P]]:
    """`with_keywords` as a decorator, typed so that type checkers see the keywords too."""
    return partial(with_keywords, arguments)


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
    parameter = inspect.signature(export).parameters[name]
    if parameter.annotation == Names and not isinstance(value, str | None):
        return list(value)
    is_path = parameter.annotation == PathLike | None and isinstance(value, os.PathLike)
    return os.fspath(value) if is_path else value
