"""What every format is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from berth.errors import BerthError
from berth.files.json_text import shown

Cells = dict[str, Any]
Numbering = Mapping[int, str]
"""The names that a label column's numbers stand for."""


class UnlabelledError(BerthError):
    """A row has its texts, and nothing in the place of a label."""


class InputChangedError(BerthError):
    """A file was written to while it was being read."""


@dataclass(slots=True)
class FileRow:
    place: str
    """`line 7`, or `row 7` in a format that has no lines."""
    cells: Cells
    """The row's cells by column name, as they are in the file."""
    fault: str | None = None
    """Why the row cannot be used."""
    values: Cells = field(default_factory=dict)
    """The cells that were asked for, by field."""
    fields: Cells | None = None
    """The cells to choose columns from, if they differ from `cells`, as in a tool's export."""
    is_unlabelled: bool = False
    """Whether its only fault is that nobody has labelled it."""
    class_names: Mapping[str, Numbering] = field(default_factory=dict)
    """The names of the classes by column, in a format that stores them, such as Parquet."""
    numbering: Numbering = field(default_factory=dict)
    """What the row says of the numbers in its label's column."""


def check_texts(values: Cells) -> dict[str, str]:
    """The values, which must all be text. A pair that is null is left out."""
    texts = {name: text for name, text in values.items() if (name, text) != ("text_pair", None)}
    for name, text in texts.items():
        if not isinstance(text, str):
            raise BerthError(f"{name}: Input should be a valid string, not {shown(text)}")
        try:
            text.encode()  # JSON can spell what no tokenizer takes.
        except UnicodeEncodeError:
            raise BerthError(
                f"{name}: not valid Unicode: it holds half of a surrogate pair"
            ) from None
    return texts
