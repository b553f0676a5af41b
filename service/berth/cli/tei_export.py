"""The export that `berth tei` runs first, and its cache.

It runs as a process of its own, so that the server never carries transformers or torch.
"""

import logging
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import typer
from pydantic import BaseModel

from berth.cli import run_reporting_errors
from berth.cli.logs import log_to_terminal
from berth.errors import BerthError
from berth.exporter.sources.layout import TOKENIZER
from berth.exporter.tei.export import TeiExport, export_as_tei
from berth.exporter.tei.files import ModelFiles
from berth.library.cache import ExportCache
from berth.repository.layout import Repository
from berth.repository.manifest import Manifest, read_manifest, verify_checksums


class _Job(BaseModel):
    root: Path
    files: ModelFiles
    wanted: TeiExport


def cached_export(
    files: ModelFiles, wanted: TeiExport, cache_dir: Path, in_use: ExitStack
) -> tuple[Repository, Manifest]:
    """A repository that holds the model until `in_use` is closed. Replicas may share the cache."""
    key = f"tei {files.source.id}"
    content = f"{files.source.revision} {sorted(files.paths)} {wanted.model_dump_json()}"
    with ExportCache(cache_dir).claim(key, content, in_use) as repository:
        if not _is_intact(repository):
            for path in repository.root.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if not repository.versions(wanted.name):
            job = _Job(root=repository.root, files=files, wanted=wanted).model_dump_json()
            command = [sys.executable, "-P", "-m", __name__]
            if status := subprocess.run(command, input=job.encode(), check=False).returncode:
                raise typer.Exit(status)
        return repository, read_manifest(repository.version_folder(wanted.name, 1))


def _is_intact(repository: Repository) -> bool:
    try:
        for name in repository.names():
            folder = repository.version_folder(name, 1)
            verify_checksums(folder, read_manifest(folder))
    except BerthError:
        return False
    return True


def _export() -> None:
    log_to_terminal()
    job = _Job.model_validate_json(sys.stdin.read())
    if TOKENIZER in job.files.paths:
        # Like TEI, this export reads tokenizer.json alone. A warning that transformers would
        # tokenize differently does not apply.
        logging.getLogger("berth.exporter.sources.tokenizer.reading").setLevel(logging.ERROR)
    export_as_tei(Repository(job.root), job.files, job.wanted)


if __name__ == "__main__":
    run_reporting_errors(_export)
