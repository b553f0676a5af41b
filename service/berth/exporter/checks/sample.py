"""The inputs that a reduced precision is calibrated and judged on."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from berth.errors import BerthError, invalid, within_field
from berth.files.columns import Columns, text_layouts
from berth.files.reading import DataFile, read_rows
from berth.files.rows import FileRow, check_texts
from berth.tasks import AnyTask
from berth.tasks.agreement import agreement_of
from berth.tasks.base import item_of
from berth.tasks.defaults import Options
from berth.tasks.fill_mask import FillMask
from berth.tasks.limits import RequestBudget, RequestLimits
from berth.tasks.multi_vector import MultiVectorEmbedding
from berth.tasks.prepared import Encoded

_FEWEST_ROWS = 10
# A fifth of the rows calibrate, two fifths set the threshold, and two fifths judge it.
_FEWEST_ROWS_TO_RECHECK = 40
_MOST_CALIBRATION_ROWS = 16
_ANSWERS_TRIED = 8
_USUAL_LABELS = ["person", "organization", "location", "date", "product"]
# A multi-vector model reads every third row as a query, so that both sides are judged.
_QUERY_STEP = 3


@dataclass(frozen=True)
class Sample:
    """The inputs to calibrate on, and the inputs to measure agreement on. They do not overlap."""

    calibration: list[Encoded[Any]]
    judging: list[Encoded[Any]]
    is_own: bool


def load_sample(
    task: AnyTask, path: Path | None, *, recheck: bool = False, defaults: Options | None = None
) -> Sample:
    """Reads the sample from a data file, or else from the built-in texts.

    Only a GLiNER model is judged with its stored `defaults`.
    """
    asked = {"labels": _USUAL_LABELS, **(defaults or {})} if task.manifest.spans else {}
    inputs: dict[Any, Encoded[Any]] = {}
    for row in _rows(task, path):
        try:
            if row.fault:
                raise BerthError(row.fault)
            texts = check_texts(row.values)
            item = task.with_mask(texts["text"]) if isinstance(task, FillMask) else item_of(texts)
            is_query = isinstance(task, MultiVectorEmbedding) and len(inputs) % _QUERY_STEP == 0
            options = {"input_type": "query", "overflow": "truncate"} if is_query else asked
            request = task.request_type.model_validate({"inputs": item, **options})
            [item] = request.inputs
            inputs[item] = task.encode(item, request, RequestBudget(RequestLimits()))
        except ValidationError as error:
            fault = within_field(invalid(error))
            raise BerthError(f"{path}, {row.place}: {fault}") from error
        except BerthError as error:
            raise BerthError(f"{path}, {row.place}: {error}") from error
    rows = list(inputs.values())
    if len(rows) < (fewest := _FEWEST_ROWS_TO_RECHECK if recheck else _FEWEST_ROWS):
        why = " for --recheck" if recheck else ""
        raise BerthError(f"{path} has {len(rows)} different rows. Give at least {fewest}{why}.")
    step = max(5, -(-len(rows) // _MOST_CALIBRATION_ROWS))
    judging = [row for index, row in enumerate(rows) if index % step]
    return Sample(rows[::step], judging, is_own=path is not None)


def why_proves_nothing(task: AnyTask, results: Sequence[Any], min_agreement: float) -> str | None:
    """Says why fp32's `results` are too uniform to test agreement on, or returns None.

    On such a sample, a model that always gives the same answer would pass.
    """
    agreement = agreement_of(task)
    if why := agreement.why_weak(results):
        return why
    if task.has_labels and task.head.per == "batch":
        # If nearly every row has the same answer, a few rows are enough to find that answer.
        few = results[:: len(results) // _ANSWERS_TRIED or 1]
        share = max(agreement.share(results, [one] * len(results)) for one in few)
        if share >= max(min_agreement, agreement.minimum):
            return f"gives {share:.1%} of the rows the same label"
    return None


def _rows(task: AnyTask, path: Path | None) -> Iterable[FileRow]:
    if path:
        return read_rows(DataFile(path), Columns(text_layouts(task.fields)))
    return [FileRow("built in", record, values=record) for record in _built_in(task)]


def built_in_texts() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("sample.toml").read_text(encoding="utf-8"))


def _built_in(task: AnyTask) -> list[dict[str, Any]]:
    texts = built_in_texts()
    passages = [passage["text"] for passage in texts["passages"]]
    questions = [
        (q, passage["text"]) for passage in texts["passages"] for q in passage["questions"]
    ]
    if "question" in task.fields:
        return [{"question": question, "context": passage} for question, passage in questions]
    sentences = [part for passage in passages for part in re.split(r"(?<=\.) ", passage)]
    singles = [{"text": text} for text in (*texts["opinions"], *sentences)]
    if task.head.per == "sequence" or task.manifest.spans:  # They need names to find.
        return singles + [{"text": text} for text in texts["news"]]
    if "text_pair" not in task.fields:
        return singles
    # Pair models need matches and mismatches: a question with its own passage, and with another.
    pairs = [
        {"text": question, "text_pair": passages[index % len(passages)] if index % 2 else passage}
        for index, (question, passage) in enumerate(questions)
    ]
    return singles + pairs
