"""Adds versions, each in one rename, one writer at a time.

A staging folder exists only for the few renames that assemble a version.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from berth.errors import BerthError
from berth.repository.layout import CONFIG_FILE, LEDGER_FILE, MANIFEST_FILE, Reference, Repository
from berth.repository.ledger import render_ledger, used_versions
from berth.repository.manifest import Manifest, read_manifest, render_manifest
from berth.repository.origins import is_same_source
from berth.repository.promoting import why_new_vectors
from berth.repository.releases import read_release
from berth.repository.triton_config import check_outputs_fit, config_with, render_config
from berth.repository.writing import (
    STAGING,
    rename_durably,
    replace_file,
    sole_writer,
    stage_bytes,
    stage_file,
    stage_link,
)


def check_writable(repository: Repository, name: str) -> None:
    for folder in (repository.root, repository.model_folder(name)):
        nearest = next(p for p in (folder, *folder.parents) if p.is_symlink() or p.exists())
        try:
            TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise BerthError(
                f"cannot publish to {folder}: {error.strerror}. Give another --repo."
            ) from error


def check_publishable(
    repository: Repository, wanted: Reference, manifest: Manifest, *, name_is_given: bool = True
) -> None:
    """Raise if `publish` would refuse. Export asks before its slow steps, too."""
    name = wanted.name
    if wanted.version in used_versions(repository, name):
        raise BerthError(
            f"{wanted} has been used, and a version number is never used again. "
            "Leave out --version to take the next one."
        )
    if not (name_is_given or manifest.staged):
        _check_replaces_own_source(repository, name, manifest)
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


def _check_replaces_own_source(repository: Repository, name: str, manifest: Manifest) -> None:
    """Refuse to replace a model from another source just because the default names match.

    Many folders are called `final`, and many owners on the hub use the same model name.
    """
    for version in read_release(repository, name).lineage:
        try:
            live = read_manifest(repository.version_folder(name, version)).source
        except BerthError:
            continue
        if is_same_source(live, manifest.source, repository):
            return
        theirs, ours = ((source.paths or [source.id])[0] for source in (live, manifest.source))
        raise BerthError(
            f"{name}@{version} came from {theirs}, and {ours} is not known to be the same source. "
            f"Export it with --name {name} to replace that model, or with another --name to keep "
            "both."
        )


def publish(
    repository: Repository, wanted: Reference, built: Path, *, name_is_given: bool = True
) -> Reference:
    """Move the files in `built` into the repository as a new version."""
    files = [path for path in built.iterdir() if path.name != MANIFEST_FILE]
    return _publish(repository, wanted, read_manifest(built), files, stage_file, name_is_given)


def publish_linked(repository: Repository, source: Reference, manifest: Manifest) -> Reference:
    """Add a version that has another manifest, and shares the other files of `source`."""
    folder = repository.version_folder(source.name, source.version or 0)
    files = [folder / name for name in manifest.checksums]
    for path in (path for path in files if not path.is_file()):
        raise BerthError(f"{path} is missing. Export the model again.")
    return _publish(repository, Reference(source.name), manifest, files, stage_link, True)


def _publish(
    repository: Repository,
    wanted: Reference,
    manifest: Manifest,
    sources: list[Path],
    bring: Callable[[Path, Path], Path],
    name_is_given: bool,
) -> Reference:
    """Add a version. An embedder whose vectors do not match the live version's is staged."""
    root, name = repository.root, wanted.name
    model = repository.model_folder(name)
    root.mkdir(parents=True, exist_ok=True)
    with sole_writer(repository.root):
        check_publishable(repository, wanted, manifest, name_is_given=name_is_given)
        version = wanted.version or max(used_versions(repository, name), default=0) + 1
        files = {path.name: bring(path, root) for path in sources}
        if not manifest.staged and why_new_vectors(repository, name, manifest):
            manifest.staged = True
        files[MANIFEST_FILE] = stage_bytes(render_manifest(manifest), MANIFEST_FILE, root)
        ledger = stage_bytes(render_ledger(repository, name, version), LEDGER_FILE, root)
        config = stage_bytes(render_config(name, manifest).encode(), CONFIG_FILE, root)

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
            replace_file(home / CONFIG_FILE, changed.encode(), root)
        rename_durably(assembly, home / str(version))
        if home != model:
            rename_durably(home, model)
        rename_durably(ledger, root / LEDGER_FILE)
    return Reference(name, version)
