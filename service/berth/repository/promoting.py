"""Changes which version is live. Each change is one rename, and deletes nothing."""

from dataclasses import replace

from berth.errors import BerthError
from berth.repository.layout import RELEASE_FILE, Reference, Repository
from berth.repository.manifest import Manifest, read_manifest, verify_checksums
from berth.repository.releases import Decision, Release, is_staged, read_release
from berth.repository.vector_spaces import why_other_space
from berth.repository.writing import replace_file, sole_writer


def why_new_vectors(repository: Repository, name: str, manifest: Manifest) -> str | None:
    """A sentence on why a version with this manifest may go live only with `--new-vectors`."""
    doubt = ""
    try:
        release = read_release(repository, name)
        maybe_live = [release.live] if release.live else list(release.unreadable)
    except BerthError:
        maybe_live = repository.versions(name)
        doubt = f"{name}'s {RELEASE_FILE} cannot be read, so any version may be the live one. "
    for version in maybe_live:
        if reason := why_other_space(repository.version_folder(name, version), manifest):
            index = f"an index that {name}@{version} built"
            subject = f"{doubt}This version's" if doubt else "Its"
            return f"{subject} vectors do not belong in {index}: {reason}."
    return None


def how_to_make_live(repository: Repository, name: str, version: int) -> str:
    """Advice on how to promote a version, for a message that says it is not live."""
    command = f"berth promote {name}@{version}"
    manifest = read_manifest(repository.version_folder(name, version))
    if reason := why_new_vectors(repository, name, manifest):
        return f"{reason} To make it live, and then build the index again: {command} --new-vectors"
    return f"To make it live: {command}"


def promote(
    repository: Repository, name: str, version: int, *, new_vectors: bool = False
) -> Release | None:
    """Make a version live. Returns the previous release, or None if its file was damaged."""
    manifest = _intact_manifest(repository, name, version)
    with sole_writer(repository.root):
        if not new_vectors and (reason := why_new_vectors(repository, name, manifest)):
            raise BerthError(
                f"{name}@{version} was not made live. {reason} If you will build the index "
                "again, add --new-vectors."
            )
        try:
            before = read_release(repository, name)
        except BerthError:
            write_release(repository, name, Release((version,)))
            return None
        earlier = [other for other in reversed(before.lineage) if other != version]
        after = Release((*earlier, version), rolled_back=before.rolled_back - {version})
        if version == before.live and not before.published:  # A job may run twice.
            after = before
        write_release(repository, name, after)
    return before


def start_trial(repository: Repository, name: str, version: int, share: float) -> Release:
    """Start a canary, or a shadow if `share` is 0, replacing any other trial.

    Returns the previous release.
    """
    manifest = _intact_manifest(repository, name, version)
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
        if share and (reason := why_new_vectors(repository, name, manifest)):
            raise BerthError(
                f"{name}@{version} cannot be a canary. {reason} Try it with --shadow, or make it "
                f"live with: berth promote {name}@{version} --new-vectors"
            )
        after = replace(
            before, trial=version, share=share, rolled_back=before.rolled_back - {version}
        )
        write_release(repository, name, after)
    return before


def roll_back(
    repository: Repository, name: str, *, new_vectors: bool = False
) -> tuple[Release, Release]:
    """End a trial, or else go back one version. Returns the releases before and after."""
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
            manifest = _intact_manifest(repository, name, lineage[0])
            if not new_vectors and (reason := why_new_vectors(repository, name, manifest)):
                raise BerthError(
                    f"{name} was not rolled back to {name}@{lineage[0]}. {reason} If your index is "
                    "still the earlier one, or you will build it again, add --new-vectors."
                )
        taken_out = before.trial or before.lineage[0]
        after = Release(tuple(reversed(lineage)), rolled_back=before.rolled_back | {taken_out})
        write_release(repository, name, after)
    return before, after


def write_release(repository: Repository, name: str, release: Release) -> None:
    """Write `release.json`. The caller must hold the repository's lock."""
    folders = {v: repository.version_folder(name, v) for v in repository.versions(name)}
    decision = Decision(
        history=[*release.history, *release.published],
        # A version that is still being copied is left out, so it counts as published on arrival.
        known=[version for version, folder in folders.items() if is_staged(folder) is not None],
        trial=release.trial,
        share=release.share,
        rolled_back=sorted(release.rolled_back),
    )
    content = f"{decision.model_dump_json()}\n".encode()
    replace_file(repository.model_folder(name) / RELEASE_FILE, content, repository.root)


def _intact_manifest(repository: Repository, name: str, version: int) -> Manifest:
    repository.check_holds(Reference(name, version))
    folder = repository.version_folder(name, version)
    try:
        verify_checksums(folder, manifest := read_manifest(folder))
    except BerthError as error:
        raise BerthError(f"no server could load {name}@{version}: {error}") from error
    return manifest
