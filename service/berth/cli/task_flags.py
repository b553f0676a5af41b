"""A flag for each option of a request, made from the tasks' request models."""

from collections import defaultdict
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Annotated, Any

from pydantic.fields import FieldInfo
from typer import Option

from berth.cli.flag_groups import split_commas
from berth.errors import flag_of
from berth.tasks import all_tasks, list_options
from berth.tasks.base import choices_of, plain_type


def _flag(name: str, by_task: dict[str, FieldInfo]) -> Parameter:
    """The task validates the value, so a flag needs only its type."""
    meanings = defaultdict(list)
    for task, field in by_task.items():
        meanings[_meaning(field)].append(task)
    text = " ".join(f"{', '.join(tasks)}: {meaning}" for meaning, tasks in meanings.items())
    first, flag = next(iter(by_task.values())), flag_of(name)
    kind = plain_type(first.annotation)
    if first.default is True:
        flag += f"/{flag_of(f'no_{name}')}"
    metavar = "A,B" if kind is list else "|".join(map(str, choices_of(first))) or None
    option = Option(flag, help=text, metavar=metavar, show_default=False)
    typed = Annotated[(str if kind is list else kind) | None, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=typed)


def _meaning(field: FieldInfo) -> str:
    text = (field.description or "").replace("`", "")
    if field.is_required() or isinstance(field.default, bool | None):
        return text
    default = (
        ",".join(map(str, field.default)) if isinstance(field.default, list) else field.default
    )
    return f"{text} Default: {str(default).removesuffix('.')}."


def _options() -> dict[str, dict[str, FieldInfo]]:
    options: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    for task in all_tasks():
        for name, field in task.options().items():
            options[name][task.name] = field
    return options


@dataclass(init=False)
class TaskFlags:
    group = "Task"
    __signature__ = Signature([_flag(name, by_task) for name, by_task in _options().items()])
    options: dict[str, Any]

    def __init__(self, **flags: Any) -> None:
        self.options = {
            name: split_commas(value) if name in list_options() else value
            for name, value in flags.items()
            if value is not None
        }
