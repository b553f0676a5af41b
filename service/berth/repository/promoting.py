"""Changes which version is live. Each change is one rename, and deletes nothing."""

from dataclasses import replace

from berth.errors import BerthError
from berth.repository.layout import RELEASE_FILE, Reference, Repository
from berth.repository.manifest import read_manifest, verify_checksums
from berth.repository.releases import Decision, Release, is_staged, read_release
from berth.repository.writing import rename_durably, sole_writer, stage_bytes


def promote(repository: Repository, name: str, version: int) -> Release:
    """Make a version live. Returns how things stood."""
    _check_intact(repository, name, version)
    with sole_writer(repository.root):
        try:
            before = read_release(repository, name)
        except BerthError:  # This is how a damaged file is replaced.
            before = Release()
        earlier = [other for other in reversed(before.lineage) if other != version]
        after = Release((*earlier, version))
        if version == before.live and not before.published:  # A job may run twice.
            after = before
        write_release(repository, name, after)
    return before


def start_trial(repository: Repository, name: str, version: int, share: float) -> Release:
    """A canary, or with a `share` of 0 a shadow, in place of any other. Returns what stood."""
    _check_intact(repository, name, version)
    with sole_writer(repository.root):
        before = read_release(repository, name)
        if before.live is None:
            raise BerthError(
                f"{name} has no live version to try it beside. "
                f"Make one live with: berth promote {name}@VERSION"
            )
        if before.live == version:
            raise BerthError(
                f"{name}@{version} is live already. To try it beside the version before it, "
                f"first run: berth rollback {name}"
            )
        write_release(repository, name, replace(before, trial=version, share=share))
    return before


def roll_back(repository: Repository, name: str) -> tuple[Release, Release]:
    """End a trial, or else go back one version. Returns how things stood, and now stand."""
    repository.check_holds(Reference(name))
    with sole_writer(repository.root):
        before = read_release(repository, name)
        lineage = before.lineage if before.trial else before.lineage[1:]
        if not lineage:
            raise BerthError(
                f"{name} has no version that was live before. "
                f"Choose one with: berth promote {name}@VERSION"
            )
        if not before.trial:
            _check_intact(repository, name, lineage[0])
        write_release(repository, name, after := Release(tuple(reversed(lineage))))
    return before, after


def write_release(repository: Repository, name: str, release: Release) -> None:
    """For a caller that holds the lock."""
    folders = {v: repository.version_folder(name, v) for v in repository.versions(name)}
    decision = Decision(
        history=[*release.history, *release.published],
        # One that is still being copied counts as published when it has arrived.
        known=[version for version, folder in folders.items() if is_staged(folder) is not None],
        trial=release.trial,
        share=release.share,
    )
    content = f"{decision.model_dump_json()}\n".encode()
    staged = stage_bytes(content, RELEASE_FILE, repository.root)
    rename_durably(staged, repository.model_folder(name) / RELEASE_FILE)


def _check_intact(repository: Repository, name: str, version: int) -> None:
    repository.check_holds(Reference(name, version))
    folder = repository.version_folder(name, version)
    try:
        verify_checksums(folder, read_manifest(folder))
    except BerthError as error:
        raise BerthError(f"no server could load {name}@{version}: {error}") from error
