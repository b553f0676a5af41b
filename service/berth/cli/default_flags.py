"""`--default` and `--named-prompt`, which export, train and configure share."""

import json
from contextlib import suppress
from typing import Annotated, Any

from berth.cli.task_flags import is_text_option, parse_option
from berth.errors import BerthError, clip
from berth.options import Option

_GROUP = "Stored with the version"

Defaults = Annotated[
    list[str] | None,
    Option(
        "The value of a request option when a request leaves it out, as JSON or plain text. "
        "KEY= removes it. Repeatable.",
        metavar="KEY=VALUE",
        group=_GROUP,
    ),
]
NamedPrompts = Annotated[
    list[str] | None,
    Option(
        "A prompt for an embedding model, which a request selects with input_type or prompt_name. "
        "NAME= removes it. Repeatable.",
        metavar="NAME=TEXT",
        group=_GROUP,
    ),
]


def parse_defaults(flags: list[str] | None) -> dict[str, Any] | None:
    pairs = _pairs(flags, "--default KEY=VALUE")
    return {key: _value(key.replace("-", "_"), text) for key, text in pairs.items()} or None


def parse_prompts(flags: list[str] | None) -> dict[str, str] | None:
    return _pairs(flags, "--named-prompt NAME=TEXT") or None


def _pairs(flags: list[str] | None, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for flag in flags or ():
        key, equals, text = flag.partition("=")
        if not (equals and (key := key.strip())):
            raise BerthError(f"write it as {form}, not {clip(flag)!r}.")
        if key in pairs:
            raise BerthError(f"{form.split()[0]} gives {clip(key)!r} twice.")
        pairs[key] = text
    return pairs


def _value(key: str, text: str) -> Any:
    """Parses a `--default` value: as JSON, or else as the option's `berth predict` flag would."""
    if not text:
        return None
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        # For a text option, such as a prompt or a label, `1` stays a string.
        if isinstance(value, list | str | None) or not is_text_option(key):
            return parse_option(key, value) if isinstance(value, str) and value else value
    return parse_option(key, text)
