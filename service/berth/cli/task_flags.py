"""A flag for each option of a request, made from the tasks' request models."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from itertools import starmap
from typing import Annotated, Any

from pydantic.fields import FieldInfo

from berth.cli.flag_groups import split_commas
from berth.errors import BerthError, clip, flag_of
from berth.options import Option
from berth.tasks import all_tasks
from berth.tasks.base import choices_of, plain_type, takes


def _number_or_by_label(text: str) -> object:
    """Parses `0.8` or `A=0.9,B=0.6`. Use a JSON object for labels that contain a comma."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    if "=" not in text:
        return float(text)
    pairs = [part.rsplit("=", 1) for part in split_commas(text)]
    by_label = {label.strip(): float(number) for label, number in pairs}
    if len(by_label) < len(pairs):
        raise ValueError
    return by_label


@dataclass(frozen=True)
class _TextForm:
    """How a list or a dict is written on the command line."""

    metavar: str
    parse: Callable[[str], object]


_TEXT_FORMS = {
    list: _TextForm("A,B", lambda text: split_commas(text) if text else []),
    dict: _TextForm("0.8|A=0.9,B=0.6", _number_or_by_label),
}


def _text_form(field: FieldInfo) -> _TextForm | None:
    return next((form for kind, form in _TEXT_FORMS.items() if takes(kind, field.annotation)), None)


def is_text_option(name: str) -> bool:
    """Whether the option takes a text, or a list."""
    fields = _options().get(name, {}).values()
    return any(plain_type(field.annotation) in (str, list) for field in fields)


def parse_option(name: str, value: Any) -> object:
    """Parses a flag's text if the option takes a list or a dict. Other values are unchanged."""
    fields = _options().get(name, {}).values()
    if not (form := next(filter(None, map(_text_form, fields)), None)):
        return value
    try:
        return form.parse(value)
    except (ValueError, RecursionError):
        examples = form.metavar.replace("|", " or ")
        raise BerthError(
            f"{flag_of(name)}: write it as {examples}, with each label once, not {clip(value)!r}."
        ) from None


def _flag(name: str, by_task: dict[str, FieldInfo]) -> Parameter:
    """Builds an option's flag. It carries only the type, since the task validates the value."""
    meanings = defaultdict(list)
    for task, field in by_task.items():
        meanings[_meaning(field)].append(task)
    text = " ".join(f"{', '.join(tasks)}: {meaning}" for meaning, tasks in meanings.items())
    first, flag = next(iter(by_task.values())), flag_of(name)
    form = _text_form(first)
    kind = str if form else plain_type(first.annotation)
    if first.default is True:
        flag += f"/{flag_of(f'no_{name}')}"
    metavar = form.metavar if form else "|".join(map(str, choices_of(first))) or None
    option = Option(text, metavar=metavar, flag=flag)
    typed = Annotated[kind | None, option]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=typed)


def _meaning(field: FieldInfo) -> str:
    text = (field.description or "").replace("`", "")
    if field.is_required() or field.default_factory or isinstance(field.default, bool | None):
        return text
    default = (
        ",".join(map(str, field.default)) if isinstance(field.default, list) else field.default
    )
    return f"{text} Default: {str(default).removesuffix('.')}."


def _options(*, answers_only: bool = False) -> dict[str, dict[str, FieldInfo]]:
    options: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    for task in (task for task in all_tasks() if task.runs_model or not answers_only):
        for name, field in task.options().items():
            options[name][task.name] = field
    return options


def _signature(*, answers_only: bool) -> Signature:
    return Signature(list(starmap(_flag, _options(answers_only=answers_only).items())))


@dataclass(init=False)
class TaskFlags:
    """The task options of the commands that score a model's answers."""

    group = "Task"
    __signature__ = _signature(answers_only=True)
    options: dict[str, Any]

    def __init__(self, **flags: Any) -> None:
        self.options = {
            name: parse_option(name, value) for name, value in flags.items() if value is not None
        }


class PredictFlags(TaskFlags):
    """The task options of `berth predict`, which adds tasks with no score, such as --tokenize."""

    __signature__ = _signature(answers_only=False)
