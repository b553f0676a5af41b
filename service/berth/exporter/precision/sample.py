"""The inputs that a reduced precision is calibrated and judged on."""

import json
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from berth.errors import BerthError, InvalidRequestError, describe_invalid
from berth.tasks import AnyTask
from berth.tasks.base import Allowance, Encoded, RequestLimits

_FEWEST_ROWS = 10
_MOST_CALIBRATION_ROWS = 16


@dataclass(frozen=True)
class Sample:
    """No input is in both parts."""

    calibration: list[Encoded[Any]]
    judging: list[Encoded[Any]]


def load_sample(task: AnyTask, path: Path | None) -> Sample:
    """From a JSON Lines file, or else from the built-in texts."""
    inputs: dict[Any, Encoded[Any]] = {}
    for line, record in _read(path) if path else enumerate(_built_in(task.name), 1):
        try:
            request = task.request_type.model_validate({"inputs": task.item_from(record)})
            [item] = request.inputs
            inputs[item] = task.encode(item, request, Allowance(RequestLimits()))
        except ValidationError as error:
            fault = describe_invalid(error).removeprefix("inputs[0]").lstrip(".: ")
            fields = ", ".join(record) or "none"
            raise BerthError(f"{path}, line {line}: {fault}. Its fields: {fields}.") from error
        except InvalidRequestError as error:
            raise BerthError(f"{path}, line {line}: {error}") from error
    rows = list(inputs.values())
    if len(rows) < _FEWEST_ROWS:
        raise BerthError(f"{path} has {len(rows)} different rows. Give at least {_FEWEST_ROWS}.")
    step = max(5, -(-len(rows) // _MOST_CALIBRATION_ROWS))
    return Sample(rows[::step], [row for index, row in enumerate(rows) if index % step])


def _read(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise BerthError(f"{path} is not UTF-8. Save it as UTF-8.") from error
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise BerthError(
                f"{path}, line {number}: not JSON Lines, which has an object per line."
            )
        yield number, record


def built_in_texts() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("sample.toml").read_text(encoding="utf-8"))


def _built_in(task: str) -> list[dict[str, Any]]:
    texts = built_in_texts()
    passages = [passage["text"] for passage in texts["passages"]]
    questions = [
        (q, passage["text"]) for passage in texts["passages"] for q in passage["questions"]
    ]
    if task == "question_answering":
        return [{"question": question, "context": passage} for question, passage in questions]
    sentences = [part for passage in passages for part in re.split(r"(?<=\.) ", passage)]
    singles = [{"text": text} for text in (*texts["opinions"], *sentences)]
    if task in ("fill_mask", "embedding"):
        return singles
    if task == "token_classification":
        return singles + [{"text": text} for text in texts["news"]]
    # Pair models need both kinds: a question beside its own passage, and beside another.
    pairs = [
        {"text": question, "text_pair": passages[index % len(passages)] if index % 2 else passage}
        for index, (question, passage) in enumerate(questions)
    ]
    return singles + pairs
