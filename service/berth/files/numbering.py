"""Finds the label names that a file gives for the numbers in its label column."""

from collections.abc import Mapping
from typing import Any

from berth.files.cells import as_place
from berth.files.columns import plain_name, spellings
from berth.files.rows import FileRow, Numbering


def class_names(features: Mapping[str, Any]) -> dict[str, Numbering]:
    """The names of each `ClassLabel` column, from a Hugging Face data set's features as JSON."""
    found: dict[str, Numbering] = {}
    for column, feature in features.items():
        match feature:
            case {"names": [*names]} | {"feature": {"names": [*names]}} | [{"names": [*names]}]:
                found[column] = dict(enumerate(names))
    return found


def numbering_of(row: FileRow, column: str) -> Numbering:
    """The names that a row gives for the numbers in `column`."""
    if column in row.class_names:
        return row.class_names[column]
    cells = row.cells
    if isinstance(options := cells.get("options"), list) and "accept" in cells:  # Prodigy's.
        pairs = [(each.get("id"), each.get("text")) for each in options if isinstance(each, dict)]
    else:  # Such as `label_text`, beside `label`.
        names = spellings(tuple(cells))
        beside = (plain_name(column) + suffix for suffix in ("text", "name"))
        pairs = [(cells.get(column), cells[names[name]]) for name in beside if name in names]
    return {
        number: name.strip()
        for value, name in pairs
        if (number := as_place(value)) is not None and isinstance(name, str) and name.strip()
    }
