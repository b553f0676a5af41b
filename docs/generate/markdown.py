"""The Markdown that the generated pages share."""

import re
from collections.abc import Iterable, Sequence

# Text that is already code, or that should be: a flag, a snake_case name, a route or a tag.
_CODE = re.compile(r"`[^`]*`|(?<![\w/-])(--[a-z][\w-]*|\w+_[\w*/]+(?:\.json)?|/[a-z][\w/]*|<\w+>)")


def prose(text: str) -> str:
    """A help text on one line, with its flags and names set as code."""
    return _CODE.sub(
        lambda found: f"`{found[1]}`" if found[1] else found[0], " ".join(text.split())
    )


def codes(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def link(heading: str) -> str:
    """A link to a heading of the same page."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading}](#{anchor})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table without the columns that are empty in every row."""
    rows = list(rows)
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cells[index].replace("|", r"\|") for index in kept) + " |"

    return "\n".join([line(header), "|---" * len(kept) + "|", *map(line, rows)])
