"""Removes a version or a whole model, in one rename, even from a full disk."""

from pathlib import Path

from berth.disks import DiskFullError
from berth.errors import BerthError
from berth.repository.layout import LEDGER_FILE, MANIFEST_FILE, RELEASE_FILE, Reference, Repository
from berth.repository.ledger import render_ledger
from berth.repository.manifest import read_manifest
from berth.repository.promoting import why_new_vectors, write_release
from berth.repository.releases import read_release
from berth.repository.writing import STAGING, rename_durably, replace_file, sole_writer


def check_removable(repository: Repository, reference: Reference) -> None:
    """Raise if `remove` would refuse, even when it is allowed to remove a live version."""
    repository.check_holds(reference)
    name = reference.name
    try:
        live, previous, *_ = read_release(repository, name).lineage
        successor = read_manifest(repository.version_folder(name, previous))
    except (ValueError, BerthError):  # No version could take over.
        return
    if live == reference.version and (reason := why_new_vectors(repository, name, successor)):
        raise BerthError(
            f"{name}@{previous} would take over from {reference}. {reason} To go back to it "
            f"before you remove {reference}: berth rollback {name} --new-vectors"
        )


def why_in_use(repository: Repository, reference: Reference) -> str | None:
    """Why removing `reference` would or might remove the live version. None if it would not."""
    name = reference.name
    try:
        release = read_release(repository, name)
    except BerthError:
        return f"{name}'s {RELEASE_FILE} cannot be read, so {reference} may be live"
    if release.live and reference.version in (None, release.live):
        return f"{name}@{release.live} is live"
    if release.unreadable and reference.version in (None, release.unreadable[-1]):
        return f"the manifest of {name}@{release.unreadable[-1]} cannot be read, so it may be live"
    return None


def remove(repository: Repository, reference: Reference, *, even_live: bool = True) -> list[int]:
    """Remove a version or a whole model, and return the versions that went."""
    repository.check_holds(reference)
    try:
        return _remove(repository, reference, even_live, free_first=False)
    except DiskFullError:
        return _remove(repository, reference, even_live, free_first=True)


def _remove(
    repository: Repository, reference: Reference, even_live: bool, free_first: bool
) -> list[int]:
    name = reference.name
    with sole_writer(repository.root):
        check_removable(repository, reference)
        if not even_live and (reason := why_in_use(repository, reference)):
            raise BerthError(f"{reason}. To remove it all the same, add --yes.")
        versions = repository.versions(name)
        going = [reference.version] if reference.version else versions
        for version in going if free_first else ():
            _free_space(repository.version_folder(name, version))
        replace_file(
            repository.root / LEDGER_FILE, render_ledger(repository, name), repository.root
        )
        # Triton fails a model that has no version, so the name goes with its last one.
        doomed = repository.model_folder(name)
        if going != versions:
            _settle_release(repository, name)
            doomed = repository.version_folder(name, going[0])
        rename_durably(doomed, doomed.with_name(STAGING))
    return going


def _settle_release(repository: Repository, name: str) -> None:
    """Rewrite `release.json`, so that a canary that the removed version ended stays ended."""
    if not (repository.model_folder(name) / RELEASE_FILE).exists():
        return
    try:
        release = read_release(repository, name)
    except BerthError:
        return
    write_release(repository, name, release)


def _free_space(folder: Path) -> None:
    """Delete all but the manifest, which keeps the version's number and its place in the release.

    A file with another link would free nothing, so it stays too.
    """
    for path in folder.iterdir():
        if path.name != MANIFEST_FILE and path.is_file() and path.stat().st_nlink == 1:
            path.unlink()
