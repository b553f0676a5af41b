"""Writes the reference pages that come from the code. `make docs` runs it."""

from pathlib import Path

from docs.generate import commands, metrics, routes

DOCS = Path(__file__).parents[1]
PAGES = {"commands.md": commands.page, "routes.md": routes.page, "metrics.md": metrics.page}
_NOTICE = "<!-- `make docs` writes this page from the code. To change it, change the code. -->"


def render(name: str) -> str:
    return "\n\n".join([_NOTICE, *PAGES[name]()]) + "\n"
