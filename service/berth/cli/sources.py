"""The exports that `berth serve SOURCE...` runs first."""

import subprocess
import sys
from pathlib import Path

import typer

from berth.errors import BerthError
from berth.exporter.options import ExportOptions
from berth.exporter.plan import check_distinct
from berth.repository.layout import Repository
from berth.repository.manifest import read_manifest
from berth.repository.releases import read_release


def export_sources(sources: list[str], repository: Repository) -> None:
    if not all(sources):
        raise BerthError("a SOURCE is empty.")
    wanted = [ExportOptions.model_validate({"source": source}) for source in sources]
    check_distinct(wanted)
    for options in wanted:
        _check_replaces_nothing(options, repository)
    # Export in subprocesses, so that the server never imports transformers or torch.
    command = [sys.executable, "-P", "-m", "berth", "export", "--if-changed"]
    for source in sources:
        if status := subprocess.call([*command, f"--repo={repository.root}", "--", source]):
            raise typer.Exit(status)


def _check_replaces_nothing(options: ExportOptions, repository: Repository) -> None:
    """Refuses to replace a version that was exported with flags by a default export."""
    name = options.reference.name
    try:
        version = read_release(repository, name).live
        live = read_manifest(repository.version_folder(name, version or 0))
    except BerthError:
        return
    fix = f"To serve it as it is: berth serve --model {name}"
    if live.settings:
        raise BerthError(f"{name} was exported with options ({', '.join(live.settings)}). {fix}")
    if options.source == name != live.source.id and not Path(name).is_dir():
        raise BerthError(f"{name} is a model in the repository, not a source. {fix}")
