"""Reads the code blocks, links and headings of a Markdown page."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

PROJECT = Path(__file__).parents[2]
_FENCED = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    kind: str
    """What follows the opening fence, such as `sh` or `sh norun`."""
    code: str
    line: int


def blocks(text):
    return [
        Block(found[2].strip(), dedent(found[3]), text.count("\n", 0, found.start()) + 1)
        for found in _FENCED.finditer(text)
    ]


def links(text):
    """The targets of inline links and images, of link definitions, and of HTML tags."""
    text = re.sub(r"`[^`\n]*`", "", _FENCED.sub("", text))
    patterns = (r"\]\(([^)\s]+)[^)]*\)", r"(?m)^\[[^]]+\]: +(\S+)", r'(?:href|src)="([^"]+)"')
    return [target for pattern in patterns for target in re.findall(pattern, text)]


def anchors(text):
    """Those that GitHub makes of the headings. It numbers a heading that is repeated."""
    found, seen = set(), Counter()
    for heading in re.findall(r"(?m)^#+ +(.+)$", _FENCED.sub("", text)):
        words = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found
