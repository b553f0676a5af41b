"""`berth models`"""

import typer

from berth.cli.flags import DEFAULT_REPO, Repo
from berth.errors import BerthError
from berth.repository.layout import Repository
from berth.repository.manifest import read_manifest

_HEADINGS = ["NAME", "VERSION", "TASK", "PRECISION", "SOURCE", "CHECKS"]


def models(repo: Repo = DEFAULT_REPO) -> None:
    """List the repository's models and versions.

    \b
    Example:
      berth models --repo /srv/models
    """
    repository = Repository(repo)
    rows = [
        [name, str(version), *_describe(repository, name, version)]
        for name in repository.names()
        for version in repository.versions(name)
    ]
    if not rows:
        typer.echo(f"There are no models in {repo}. Add one with: berth export SOURCE")
        return
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    for row in (_HEADINGS, *rows):
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _describe(repository: Repository, name: str, version: int) -> list[str]:
    try:
        manifest = read_manifest(repository.version_folder(name, version))
    except BerthError as error:
        return ["-", "-", "-", str(error)]
    checks = ", ".join(check.name for check in manifest.checks)
    precision = "int8+fp32" if manifest.recheck else manifest.precision
    return [manifest.task, precision, manifest.source.id, checks]
