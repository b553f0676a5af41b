"""Adds and removes versions, each in one rename, one writer at a time.

Triton takes every folder in the root for a model, so the slow part of publishing happens in plain
files. A staging folder exists only for the few renames that assemble a version.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from berth.errors import BerthError
from berth.repository.layout import CONFIG_FILE, LEDGER_FILE, Reference, Repository
from berth.repository.manifest import Manifest, read_manifest
from berth.repository.triton_config import check_config_fits, render_config

_LOCK_FILE = ".lock"
_STAGING = ".staging"

_Ledger = TypeAdapter(dict[str, list[int]])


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
    config = repository.model_folder(name) / CONFIG_FILE
    if config.exists():
        check_config_fits(config, manifest)


def publish(repository: Repository, wanted: Reference, built: Path) -> Reference:
    """Move the files in `built` into the repository as a new version."""
    manifest = read_manifest(built)
    root, name = repository.root, wanted.name
    model = repository.model_folder(name)
    root.mkdir(parents=True, exist_ok=True)
    with _sole_writer(repository):
        check_publishable(repository, wanted, manifest)
        version = wanted.version or max(used_versions(repository, name), default=0) + 1
        (built / CONFIG_FILE).write_text(render_config(name, manifest), encoding="utf-8")
        files = {path.name: _stage(path, root) for path in list(built.iterdir())}
        ledger = _stage_ledger(repository, name, version)
        config = files.pop(CONFIG_FILE)

        home = model if model.exists() else root / _STAGING
        assembly = home / _STAGING
        for folder in (home, assembly):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)
        for file_name, staged in files.items():
            staged.rename(assembly / file_name)
        if not (home / CONFIG_FILE).exists():
            config.rename(home / CONFIG_FILE)
        _rename_durably(assembly, home / str(version))
        if home != model:
            _rename_durably(home, model)
        _rename_durably(ledger, root / LEDGER_FILE)
    return Reference(name, version)


def remove(repository: Repository, reference: Reference) -> list[int]:
    """Remove a version or a whole model, and return the versions that went."""
    name = reference.name
    if not repository.versions(name):
        known = ", ".join(repository.names()) or "none"
        raise BerthError(f"there is no model {name} in {repository.root}. Models: {known}.")
    with _sole_writer(repository):
        versions = repository.versions(name)
        if reference.version is not None and reference.version not in versions:
            known = ", ".join(map(str, versions))
            raise BerthError(f"{name} has no version {reference.version}. Versions: {known}.")
        _rename_durably(_stage_ledger(repository, name), repository.root / LEDGER_FILE)
        # Triton fails a model that has no version, so the name goes with its last one.
        if reference.version is None or len(versions) == 1:
            doomed = repository.model_folder(name)
        else:
            doomed, versions = (
                repository.version_folder(name, reference.version),
                [reference.version],
            )
        _rename_durably(doomed, doomed.with_name(_STAGING))
    return versions


@contextmanager
def _sole_writer(repository: Repository) -> Iterator[None]:
    with FileLock(repository.root / _LOCK_FILE):
        _sweep(repository.root)
        try:
            yield
        finally:
            _sweep(repository.root)


def _sweep(root: Path) -> None:
    """Whatever is staged while we hold the lock is ours, or a killed writer's."""
    for path in [*root.glob(f"{_STAGING}*"), *root.glob(f"[!.]*/{_STAGING}")]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _stage(source: Path, root: Path) -> Path:
    staged = root / f"{_STAGING}.{source.name}"
    shutil.move(source, staged)
    staged.chmod(0o644)  # The server often runs as another user.
    _sync(staged)
    return staged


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
    staged = repository.root / f"{_STAGING}{LEDGER_FILE}"
    staged.write_bytes(_Ledger.dump_json(_read_ledger(repository) | {name: used}))
    _sync(staged)
    return staged


def _rename_durably(source: Path, target: Path) -> None:
    _sync(source)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
