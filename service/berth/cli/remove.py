"""`berth remove`"""

from typing import Annotated

import typer

from berth.cli.flags import DEFAULT_REPO, Repo
from berth.repository.layout import Reference, Repository


def remove(
    model: Annotated[str, typer.Argument(metavar="NAME[@VERSION]")], repo: Repo = DEFAULT_REPO
) -> None:
    """Remove a version, or a whole model. Its version numbers are never used again.

    \b
    Example:
      berth remove tickets@2
    """
    from berth.repository import publishing

    reference = Reference.parse(model)
    for version in publishing.remove(Repository(repo), reference):
        typer.echo(f"Removed {Reference(reference.name, version)}")
