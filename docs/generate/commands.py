"""commands.md, from the command line's own definitions."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, EnumType
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from typer.main import get_command

from berth.cli.app import make_app
from berth.options import variable_of
from docs.generate.markdown import codes, link, prose, table

_INTRODUCTION = """\
# Commands

`berth COMMAND --help` shows the same text in a terminal.

A flag marked † can also be set as an environment variable: `--http-port` is `BERTH_HTTP_PORT`."""
_HEADER = ("Flag", "Default", "Variable", "Meaning")
_UNGROUPED = "Options"
# The help of a task's option has a part for each list of tasks: "classification, zero_shot: ...".
_TASKS = re.compile(r"(?:^|(?<=\.) )([a-z_]+(?:, [a-z_]+)*): ")
_PLACEHOLDERS = {int: "N", float: "X", Path: "PATH"}


class Row(NamedTuple):
    flag: str
    default: str
    variable: str
    meaning: str


def page() -> Iterator[str]:
    commands = get_command(make_app()).commands
    groups = {name: _groups(command) for name, command in commands.items()}
    users: dict[str, dict[Row, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, own in groups.items():
        for heading, rows in own.items():
            for row in rows:
                users[heading][row].append(name)
    # Commands share a heading if they have a flag under it in common.
    sharers = {
        heading: [n for n in commands if any(n in who and len(who) > 1 for who in rows.values())]
        for heading, rows in users.items()
        if heading != _UNGROUPED
    }

    yield _INTRODUCTION
    summaries = ((link(f"`berth {name}`"), _help(c)[0]) for name, c in commands.items())
    yield table(("Command", "Does"), summaries)
    for name, command in commands.items():
        shared = [heading for heading in groups[name] if name in sharers.get(heading, ())]
        yield f"## `berth {name}`"
        yield from _help(command)
        for heading, rows in groups[name].items():
            if heading not in shared:
                if heading != _UNGROUPED:
                    yield f"**{heading}**"
                yield table(_HEADER, rows)
        if shared:
            yield f"It also takes the shared flags under {', '.join(map(link, shared))}."

    yield "## Shared flags"
    for heading, names in sharers.items():
        if names:
            yield from _shared_section(heading, names, users[heading])


def _shared_section(heading: str, names: list[str], users: dict[Row, list[str]]) -> Iterator[str]:
    """A flag whose help differs a little between commands is shown as the first command has it."""
    by_flag: dict[str, tuple[Row, set[str]]] = {}
    for row, who in users.items():
        if takers := set(who) & set(names):
            by_flag.setdefault(row.flag, (row, set()))[1].update(takers)
    rows = []
    for row, takers in by_flag.values():
        only = "" if takers == set(names) else f" Only for {codes(sorted(takers))}."
        rows.append(row._replace(meaning=row.meaning + only))
    yield f"### {heading}"
    yield f"For {codes(names)}."
    yield table(_HEADER, rows)


def _help(command: Any) -> list[str]:
    """The paragraphs of a command's help, with its examples as code."""
    paragraphs = []
    for text in inspect.cleandoc(command.help.replace("\b\n", "")).split("\n\n"):
        title, _, lines = text.strip().partition("\n")
        is_example = title.startswith("Example")
        paragraphs.append(f"```sh\n{inspect.cleandoc(lines)}\n```" if is_example else prose(text))
    return paragraphs


def _groups(command: Any) -> dict[str, list[Row]]:
    """A command's arguments and flags, under the headings that `--help` gives them."""
    groups: dict[str, list[Row]] = {_UNGROUPED: []}
    for parameter in command.params:
        if not parameter.hidden:
            heading = parameter.rich_help_panel or _UNGROUPED
            groups.setdefault(heading, []).append(_row(parameter, heading))
    return {heading: rows for heading, rows in groups.items() if rows}


def _row(parameter: Any, heading: str) -> Row:
    flag, variable = f"`{_spelling(parameter)}`", ""
    if parameter.envvar == variable_of(parameter.name):
        flag += " †"
    elif parameter.envvar:
        variable = f"`{parameter.envvar}`"
    meaning = prose(parameter.help or "")
    if heading == "Task":
        parts = _TASKS.split(parameter.help)[1:]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        meaning = "<br>".join(f"*{tasks}:* {prose(text)}" for tasks, text in pairs)
    return Row(flag, _default(parameter), variable, meaning)


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    flag = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return flag
    kind = parameter.type_descriptor.annotation
    return f"{flag} {parameter.metavar or _placeholder(kind)}"


def _placeholder(kind: Any) -> str:
    if isinstance(kind, EnumType):
        return "|".join(choice.value for choice in kind)
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    return _PLACEHOLDERS.get(kind, "TEXT")


def _default(parameter: Any) -> str:
    value = parameter.default
    if parameter.required:
        return "required"
    if value is None or value is False or value == "":
        return ""
    if isinstance(value, float):
        return f"`{value:g}`"
    return f"`{value.value if isinstance(value, Enum) else value}`"
