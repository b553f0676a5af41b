"""`berth configure`"""

import time
from dataclasses import replace
from typing import Annotated

import typer

from berth.cli.default_flags import Defaults, NamedPrompts, parse_defaults, parse_prompts
from berth.cli.flags import DEFAULT_REPO, Repo
from berth.cli.terminal import printable
from berth.errors import BerthError
from berth.options import Option
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import read_manifest
from berth.repository.releases import read_release


def configure(
    model: Annotated[
        str,
        typer.Argument(
            metavar="NAME[@VERSION]", help="The version to start from. Default: the live version."
        ),
    ],
    default: Defaults = None,
    named_prompt: NamedPrompts = None,
    stage: Annotated[
        bool, Option("Publish the version without making it live. See berth promote.")
    ] = False,
    repo: Repo = DEFAULT_REPO,
) -> None:
    """Add a version with the same weights and different request defaults.

    With no flags, show the defaults that the version stores.

    \b
    Example:
      berth configure tickets --default threshold=0.8
    """
    from berth.exporter.configure import configure as configure_version
    from berth.exporter.defaults import Changes, describe_stored
    from berth.exporter.export import report_published

    changes = Changes.of(parse_defaults(default), parse_prompts(named_prompt))
    changes = replace(changes, flags_detectors=False)
    wanted, repository = Reference.parse(model), Repository(repo)
    repository.check_holds(wanted)
    release = read_release(repository, name := wanted.name)
    if not (version := wanted.version or next(iter(release.candidates), None)):
        raise BerthError(f"{name} has no live version. Give one as {name}@VERSION.")
    source, manifest = (
        Reference(name, version),
        read_manifest(repository.version_folder(name, version)),
    )
    if not (default or named_prompt) or changes.are_in(manifest):
        typer.echo(printable(f"{source} is unchanged. {describe_stored(manifest)}"))
        return
    # Stage a copy of a version that is not live, or new defaults would change the live weights.
    staged, started = stage or version != release.live, time.perf_counter()
    published = configure_version(repository, source, changes, stage=staged)
    report_published(repository, published, started, stage=stage)
    if release.trial and not read_release(repository, name).trial:
        typer.echo(f"Ended the {release.describe_trial()}, {name}@{release.trial}.")
