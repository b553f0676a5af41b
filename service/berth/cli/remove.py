"""`berth remove`"""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from berth.cli.flags import DEFAULT_REPO, Repo
from berth.errors import BerthError
from berth.options import Option
from berth.repository.layout import Reference, Repository
from berth.repository.releases import read_release


def remove(
    model: Annotated[
        str,
        typer.Argument(
            metavar="NAME[@VERSION]",
            help="The version to remove. NAME alone removes every version.",
        ),
    ],
    yes: Annotated[bool, Option("Remove a live version without asking.")] = False,
    repo: Repo = DEFAULT_REPO,
) -> None:
    """Remove a version, or a whole model. Its version numbers are never used again.

    \b
    Example:
      berth remove tickets@2
    """
    from berth.repository import removing

    reference, repository = Reference.parse(model), Repository(repo)
    name = reference.name
    removing.check_removable(repository, reference)
    # Ask before taking the repository's lock, so that waiting for an answer blocks nobody.
    is_terminal = bool(sys.stdin) and sys.stdin.isatty()
    if not yes and is_terminal and (reason := removing.why_in_use(repository, reference)):
        what = reference if reference.version else f"every version of {name}"
        yes = typer.confirm(f"{reason}. Remove {what}?", abort=True, err=True)
    for version in removing.remove(repository, reference, even_live=yes):
        typer.echo(f"Removed {Reference(name, version)}")
    with suppress(BerthError):
        if repository.versions(name) and not read_release(repository, name).candidates:
            typer.echo(
                f"{name} has no live version now. Run: berth promote {name}@VERSION", err=True
            )
