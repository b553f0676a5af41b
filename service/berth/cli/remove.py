"""`berth remove`"""

from contextlib import suppress
from typing import Annotated

import typer

from berth.cli.flags import DEFAULT_REPO, Repo
from berth.errors import BerthError
from berth.repository.layout import Reference, Repository
from berth.repository.releases import read_release


def remove(
    model: Annotated[str, typer.Argument(metavar="NAME[@VERSION]")], repo: Repo = DEFAULT_REPO
) -> None:
    """Remove a version, or a whole model. Its version numbers are never used again.

    \b
    Example:
      berth remove tickets@2
    """
    from berth.repository import publishing

    reference, repository = Reference.parse(model), Repository(repo)
    name = reference.name
    for version in publishing.remove(repository, reference):
        typer.echo(f"Removed {Reference(name, version)}")
    with suppress(BerthError):
        if repository.versions(name) and not read_release(repository, name).candidates:
            typer.echo(
                f"{name} has no live version now. Run: berth promote {name}@VERSION", err=True
            )
