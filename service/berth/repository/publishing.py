"""Adds and removes versions, each in one rename, one writer at a time.

A staging folder exists only for the few renames that assemble a version.
"""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from pydantic import TypeAdapter, ValidationError

from berth.errors import BerthError
from berth.repository.layout import CONFIG_FILE, LEDGER_FILE, RELEASE_FILE, Reference, Repository
from berth.repository.manifest import Manifest, read_manifest
from berth.repository.promoting import write_release
from berth.repository.releases import read_release
from berth.repository.triton_config import check_outputs_fit, config_with, render_config
from berth.repository.writing import STAGING, rename_durably, sole_writer, stage_bytes, stage_file

_Ledger = TypeAdapter(dict[str, list[int]])


def check_writable(repository: Repository, name: str) -> None:
    for folder in (repository.root, repository.model_folder(name)):
        nearest = next(p for p in (folder, *folder.parents) if p.is_symlink() or p.exists())
        try:
            TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise BerthError(
                f"cannot publish to {folder}: {error.strerror}. Give another --repo."
            ) from error


def check_publishable(repository: Repository, wanted: Reference, manifest: Manifest) -> None:
    """Raise if `publish` would refuse. Export asks before its slow steps, too."""
    name = wanted.name
    if wanted.version in used_versions(repository, name):
        raise BerthError(
            f"{wanted} has been used, and a version number is never used again. "
            "Leave out --version to take the next one."
        )
    for version in repository.versions(name):
        earlier = None
        with suppress(BerthError):  # A damaged version must not block its replacement.
            earlier = read_manifest(repository.version_folder(name, version))
        if earlier and earlier.task != manifest.task:
            raise BerthError(
                f"{name} is a {earlier.task} model, but this export is {manifest.task}. "
                "Choose another name with --name."
            )
        if earlier:
            check_outputs_fit(name, earlier, manifest)
    config = repository.model_folder(name) / CONFIG_FILE
    if config.exists():
        config_with(config, manifest)
    if not manifest.staged:
        read_release(repository, name)  # If it is damaged, the version would not go live.


def publish(repository: Repository, wanted: Reference, built: Path) -> Reference:
    """Move the files in `built` into the repository as a new version."""
    manifest = read_manifest(built)
    root, name = repository.root, wanted.name
    model = repository.model_folder(name)
    root.mkdir(parents=True, exist_ok=True)
    with sole_writer(repository.root):
        check_publishable(repository, wanted, manifest)
        version = wanted.version or max(used_versions(repository, name), default=0) + 1
        (built / CONFIG_FILE).write_text(render_config(name, manifest), encoding="utf-8")
        files = {path.name: stage_file(path, root) for path in list(built.iterdir())}
        ledger = _stage_ledger(repository, name, version)
        config = files.pop(CONFIG_FILE)

        home = model if model.exists() else root / STAGING
        assembly = home / STAGING
        for folder in (home, assembly):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)
        for file_name, staged in files.items():
            staged.rename(assembly / file_name)
        if not (home / CONFIG_FILE).exists():
            config.rename(home / CONFIG_FILE)
        elif changed := config_with(home / CONFIG_FILE, manifest):
            # First, since it suits the earlier versions too.
            rename_durably(stage_bytes(changed.encode(), CONFIG_FILE, root), home / CONFIG_FILE)
        rename_durably(assembly, home / str(version))
        if home != model:
            rename_durably(home, model)
        rename_durably(ledger, root / LEDGER_FILE)
    return Reference(name, version)


def remove(repository: Repository, reference: Reference) -> list[int]:
    """Remove a version or a whole model, and return the versions that went."""
    name = reference.name
    repository.check_holds(reference)
    with sole_writer(repository.root):
        repository.check_holds(reference)
        versions = repository.versions(name)
        if (repository.model_folder(name) / RELEASE_FILE).exists():
            with suppress(BerthError):  # Or a canary that this version ended would come back.
                write_release(repository, name, read_release(repository, name))
        rename_durably(_stage_ledger(repository, name), repository.root / LEDGER_FILE)
        # Triton fails a model that has no version, so the name goes with its last one.
        if reference.version is None or len(versions) == 1:
            doomed = repository.model_folder(name)
        else:
            doomed, versions = (
                repository.version_folder(name, reference.version),
                [reference.version],
            )
        rename_durably(doomed, doomed.with_name(STAGING))
    return versions


def _read_ledger(repository: Repository) -> dict[str, list[int]]:
    path = repository.root / LEDGER_FILE
    try:
        return _Ledger.validate_json(path.read_bytes()) if path.exists() else {}
    except ValidationError as error:
        raise BerthError(
            f"{path}, the list of used version numbers, is damaged. Restore or delete it."
        ) from error


def used_versions(repository: Repository, name: str) -> set[int]:
    return {*_read_ledger(repository).get(name, []), *repository.versions(name)}


def _stage_ledger(repository: Repository, name: str, *new_versions: int) -> Path:
    used = sorted({*used_versions(repository, name), *new_versions})
    content = _Ledger.dump_json(_read_ledger(repository) | {name: used})
    return stage_bytes(content, LEDGER_FILE, repository.root)
