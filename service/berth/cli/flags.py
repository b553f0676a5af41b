"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_REPO = Path("model_repo")

Repo = Annotated[
    Path, typer.Option(envvar="BERTH_REPO", metavar="DIR", help="The model repository.")
]


def setting(name: str, meaning: str, **options: Any) -> Any:
    """A flag that can also be given as a `BERTH_*` variable."""
    variable = f"BERTH_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=meaning, **options)
