"""Parses a token classifier's tags: IO, IOB1, BIO, BIOES, BILOU, BMES and BMEWO."""

import re
from collections.abc import Iterable
from typing import NamedTuple

OUTSIDE = "O"
UNNAMED = "ENTITY"
"""The entity type of bare tags, such as B and I."""

# Begin; inside or middle; end or last; and single, unit or whole.
_MARKS, _OPENS, _CLOSES = set("BIMELSUW"), set("BSUW"), set("ELSUW")

_USUAL = re.compile(r"(?P<mark>[BIMELSUW])-(?P<kind>.+)", re.DOTALL)
_UNUSUAL = [
    re.compile(r"(?P<mark>[A-Za-z])[-_](?P<kind>.+)", re.DOTALL),
    re.compile(r"(?P<kind>.+)[-_](?P<mark>[A-Za-z])", re.DOTALL),
    re.compile(r"(?P<mark>[A-Za-z])(?P<kind>)"),
]


class Tag(NamedTuple):
    """A parsed tag.

    Adjacent words of one kind form one entity, unless the first closes it or the second opens
    another.
    """

    kind: str
    opens: bool = False
    closes: bool = False


def read_tags(names: Iterable[str]) -> dict[str, Tag]:
    """Parse a whole tag set at once, since `LOC-B` is a plain tag unless there is a `LOC-I` too."""
    tags = {name: Tag(name) for name in names}
    inside = [name for name in tags if name.upper() != OUTSIDE]
    if marked := _marked(inside):
        tags |= {name: Tag(OUTSIDE) for name in tags.keys() - inside}
    for name, (mark, kind) in marked.items():
        tags[name] = Tag(kind or UNNAMED, mark in _OPENS, mark in _CLOSES)
    return tags


def _marked(names: list[str]) -> dict[str, tuple[str, str]]:
    """The mark and the kind of each tag that has a mark."""
    marked: dict[str, tuple[str, str]] = {}
    for spelling in _UNUSUAL:
        found, marks = _split(spelling, names)
        # TYPE_A and TYPE_B, or SIZE-S and SIZE-M, are plain tags.
        if marks <= _MARKS and "B" in marks and marks & {"I", "M"}:
            marked = found
            break
    found, marks = _split(_USUAL, names)
    # E-MAIL, among NAME and PHONE, is a plain tag too.
    return marked | found if marks & {"B", "I"} or len(found) == len(names) else marked


def _split(
    spelling: re.Pattern[str], names: list[str]
) -> tuple[dict[str, tuple[str, str]], set[str]]:
    matches = filter(None, map(spelling.fullmatch, names))
    found = {match[0]: (match["mark"].upper(), match["kind"]) for match in matches}
    return found, {mark for mark, _ in found.values()}
