"""Reads entities that a file gives as character offsets."""

from itertools import zip_longest
from typing import Any, NamedTuple

from berth.errors import BerthError
from berth.files.cells import as_whole
from berth.files.columns import plain_name
from berth.files.json_text import shown

# Each tool's keys, without letter case or underscores: spaCy's and Prodigy's, doccano's and Ground
# Truth's, Presidio's, Comprehend's, and those of transformers' pipeline and Label Studio.
_KEYS = {
    "start": ("start", "startoffset", "startposition", "beginoffset"),
    "end": ("end", "endoffset", "endposition"),
    "label": ("label", "entitytype", "type", "entitygroup", "entity", "labels"),
    "text": ("text", "entityvalue"),
}


class LabelledSpan(NamedTuple):
    start: int
    end: int
    label: str


def as_rows(cell: Any) -> Any:
    """The list of entities in an object that wraps one. Any other cell is returned as it is."""
    if not (isinstance(cell, dict) and cell and all(isinstance(v, list) for v in cell.values())):
        return cell
    if len(cell) == 1:  # spaCy's {"entities": [...]}, or its one group of spans.
        return next(iter(cell.values()))
    if "start" in cell:  # Hugging Face's datasets keep a list for each key.
        return [dict(zip(cell, row, strict=True)) for row in zip_longest(*cell.values())]
    return cell


def read_spans(mark: Any, text: str) -> list[LabelledSpan]:
    """The entity in a list or an object. One of Label Studio's may have several labels."""
    fields = _fields(mark)
    start, end, label = as_whole(fields["start"]), as_whole(fields["end"]), fields["label"]
    labels = label if isinstance(label, list) and label else [label]
    if start is None or end is None or not all(isinstance(name, str) for name in labels):
        raise BerthError(
            f"an entity needs a start, an end and a label, and {shown(mark)} lacks one"
        )
    start, end = _in_code_points(mark, fields["text"], text, start, end)
    if not (0 <= start < end <= len(text) and (covered := text[start:end]).strip()):
        raise BerthError(f"the entity from {start} to {end} covers no word of the text")
    if not _is_quoted(fields["text"], covered):
        raise BerthError(
            f"the entity {shown(fields['text'])} is placed from {start} to {end}, "
            f"where the text has {shown(covered)}"
        )
    # A mouse often takes a space with the word.
    start += len(covered) - len(covered.lstrip())
    return [LabelledSpan(start, start + len(covered.strip()), name) for name in labels]


def _fields(mark: Any) -> dict[str, Any]:
    """An entity's value for each of `_KEYS`, or None."""
    match mark:
        case dict():
            found = {plain_name(str(key)): v for key, v in mark.items() if v is not None}
        case [label, start, end] if as_whole(label) is None:  # Argilla's order.
            found = {"start": start, "end": end, "label": label}
        case _:  # spaCy may add an id in a knowledge base.
            found = dict(zip(("start", "end", "label"), mark, strict=False))
    return {
        name: next((found[k] for k in keys if k in found), None) for name, keys in _KEYS.items()
    }


def _in_code_points(mark: Any, own: object, text: str, start: int, end: int) -> tuple[int, int]:
    """Convert offsets to code points. doccano and early Label Studio count UTF-16 units."""
    units = text.encode("utf-16-le")
    if len(units) == 2 * len(text) or not 0 <= start < end <= len(units) // 2:
        return start, end
    try:
        first, last = (len(units[: 2 * place].decode("utf-16-le")) for place in (start, end))
    except UnicodeDecodeError:  # Counted so, it would cut an emoji in two.
        return start, end

    def evidence(place: tuple[int, int]) -> tuple[bool, ...]:
        covered = text[slice(*place)]
        return place[1] <= len(text), _is_quoted(own, covered), _is_whole_words(text, *place)

    plain, in_units = (start, end), (first, last)
    if plain == in_units or evidence(plain) != evidence(in_units):
        return max(plain, in_units, key=evidence)
    if isinstance(mark, dict):  # Its keys tell which tool wrote it.
        return in_units if "start_offset" in mark else plain
    raise BerthError(
        f"the entity from {start} to {end} is {shown(text[start:end])}, or "
        f"{shown(text[first:last])} if an emoji counts as two. "
        'Write it as an object with "start", "end", "label" and its own "text"'
    )


def _is_quoted(own: object, covered: str) -> bool:
    """Whether `covered` matches the entity's own text, if any. Label Studio escapes line breaks."""
    if not isinstance(own, str):
        return True
    return own.replace("\\n", " ").split() == covered.replace("\\n", " ").split()


def _is_whole_words(text: str, start: int, end: int) -> bool:
    cuts = (text[place - 1 : place + 1] for place in (start, end) if 0 < place < len(text))
    covered = text[start:end]
    return end <= len(text) and covered == covered.strip() and not any(map(str.isalnum, cuts))
