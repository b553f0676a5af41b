"""`berth promote` and `berth rollback`"""

from typing import Annotated

import typer

from berth.cli.flags import DEFAULT_REPO, Repo
from berth.errors import BerthError
from berth.options import Option
from berth.repository.layout import RELEASE_FILE, Reference, Repository

_NewVectors = Annotated[
    bool,
    Option(
        "Allow an embedding model whose vectors differ from the live version's. "
        "You must then rebuild your vector index."
    ),
]


def promote(
    model: Annotated[str, typer.Argument(metavar="NAME@VERSION", help="The version to promote.")],
    share: Annotated[
        float | None,
        Option("Make the version a canary, which answers this share of the requests: 0 to 1."),
    ] = None,
    shadow: Annotated[
        bool,
        Option("Make the version a shadow, which gets copies of requests and answers no client."),
    ] = False,
    new_vectors: _NewVectors = False,
    repo: Repo = DEFAULT_REPO,
) -> None:
    """Make a version live, a canary or a shadow.

    \b
    Example:
      berth promote tickets@2 --share 0.1
    """
    from berth.repository import promoting

    reference, repository = Reference.parse(model), Repository(repo)
    name, version = reference.name, reference.version
    if version is None:
        repository.check_holds(reference)
        known = ", ".join(map(str, repository.versions(name)))
        raise BerthError(f"say which version, as {name}@VERSION. Versions: {known}.")
    if shadow and share is not None:
        raise BerthError("give --share or --shadow, not both.")
    if share is not None and not 0 < share <= 1:
        raise BerthError(f"--share must be over 0 and at most 1, such as 0.1, not {share:g}.")
    goes_live = share == 1 or not (share or shadow)
    if new_vectors and not goes_live:
        raise BerthError("--new-vectors makes a version live, so leave out --share and --shadow.")

    if goes_live:
        before = promoting.promote(repository, name, version, new_vectors=new_vectors)
        if before is None:
            typer.echo(f"{reference} is live.")
            typer.echo(
                f"{name}'s {RELEASE_FILE} was damaged, so its history is lost: any canary or "
                "shadow has ended, and berth rollback has no version to go back to.",
                err=True,
            )
            return
        if before.live == version:
            typer.echo(f"{reference} is live already.")
            return
        replaced = f", in place of {name}@{before.live}" if before.live else ""
        typer.echo(f"{reference} is live{replaced}.")
    else:
        before = promoting.start_trial(repository, name, version, share or 0)
        role = f"a canary, with {share * 100:g}% of the requests" if share else "a shadow"
        typer.echo(f"{reference} is {role}. {name}@{before.live} is live.")
    if before.trial not in (None, version):
        typer.echo(f"Ended the {before.describe_trial()}, {name}@{before.trial}.")


def rollback(
    model: Annotated[str, typer.Argument(metavar="NAME", help="The model to roll back.")],
    new_vectors: _NewVectors = False,
    repo: Repo = DEFAULT_REPO,
) -> None:
    """End a canary or shadow, or else go back to the previous live version.

    Nothing is deleted.

    \b
    Example:
      berth rollback tickets
    """
    from berth.repository import promoting

    reference = Reference.parse(model)
    if reference.version:
        raise BerthError(f"give only the name. To make that version live: berth promote {model}")
    before, after = promoting.roll_back(Repository(repo), model, new_vectors=new_vectors)
    if before.trial:
        ended = f"Ended the {before.describe_trial()}, {model}@{before.trial}."
        typer.echo(f"{ended} {model}@{after.live} is live.")
    else:
        typer.echo(f"{model}@{after.live} is live, in place of {model}@{before.live}.")
