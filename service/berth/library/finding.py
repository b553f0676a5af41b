"""Which model a name or a source stands for. Looking one up never changes the repository."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from berth.backends.base import start_backend
from berth.engine.settings import Settings
from berth.errors import BerthError, ModelNotFoundError, clip
from berth.exporter.options import ExportOptions
from berth.library.cache import ExportCache
from berth.repository.layout import TOKENIZER_FILE, Reference, Repository, check_name
from berth.repository.manifest import Manifest, newest_manifest, read_manifest, verify_checksums
from berth.repository.publishing import used_versions
from berth.repository.releases import read_release

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedModel:
    repository: Repository
    reference: Reference
    source: str | None = None
    """Set for a cached export, whose name and version may be another model's in the repository."""

    def preview(self) -> tuple[Path, Manifest]:
        """The folder and manifest of the version that should load. Its weights are not read."""
        name, number, faults = self.reference.name, self.reference.version, []
        for version in [number] if number else read_release(self.repository, name).candidates:
            folder = self.repository.version_folder(name, version)
            try:
                verify_checksums(folder, manifest := read_manifest(folder), [TOKENIZER_FILE])
            except BerthError as error:
                faults.append(f"{name}@{version} cannot be loaded: {error}")
            else:
                return folder, manifest
        raise BerthError(faults[0] if faults else f"{self.reference} has been removed.")


@contextmanager
def find_model(repository: Repository, wanted: str, settings: Settings) -> Iterator[ResolvedModel]:
    """A name in the repository, or else a folder or hub id. Load it before the block ends."""
    name, names = wanted.partition("@")[0], repository.names()
    with ExitStack() as in_use:
        if name in names:
            yield ResolvedModel(repository, _present(repository, wanted))
        elif "/" in name or (wanted and Path(wanted).expanduser().is_dir()):
            yield _exported(repository, wanted, settings, in_use)
        elif cached := _cached(repository, wanted, settings):
            yield cached
        else:
            known = f"Models: {', '.join(names)}." if names else "Add one with: berth export SOURCE"
            raise ModelNotFoundError(
                f"there is no model {clip(wanted)!r} in {repository.root}. {known}"
            )


def _present(repository: Repository, wanted: str) -> Reference:
    reference = Reference.parse(wanted)
    versions = repository.versions(reference.name)
    listed = ", ".join(map(str, versions))
    if reference.version not in (None, *versions):
        raise ModelNotFoundError(f"there is no model {reference}. Versions: {listed}.")
    if not (reference.version or read_release(repository, reference.name).candidates):
        raise ModelNotFoundError(
            f"{reference} has no live version. Give one as {reference}@VERSION: {listed}."
        )
    return reference


def _exported(
    repository: Repository, source: str, settings: Settings, in_use: ExitStack
) -> ResolvedModel:
    from berth.exporter.export import export
    from berth.exporter.sources.locating import locate, pinned_commit

    options = _default_export(source)
    name, is_remote = options.reference.name, settings.remote
    commit = pinned_commit(source)
    revision = commit or locate(source)[1].revision
    # A remote backend cannot read the cache, and a pinned commit must work offline.
    unchecked = is_remote or bool(commit)
    if same := _export_in(repository, name, revision, weights=not is_remote, unchecked=unchecked):
        return ResolvedModel(repository, same)
    if is_remote:
        raise BerthError(
            f"--backend {settings.backend} runs only what is in {repository.root}, which does not "
            f"hold {source} as it is now. Leave out --backend, or deploy it first with: "
            "berth export"
        )
    with ExportCache(settings.cache_dir, repository).claim(source, revision, in_use) as cache:
        if not (reference := _export_in(cache, name, revision)):
            start_backend(settings).close()  # A backend that cannot start is not worth an export.
            reference = export(cache, options)
        return ResolvedModel(cache, reference, source)


def _default_export(source: str) -> ExportOptions:
    options = ExportOptions.model_validate({"source": source})
    try:
        check_name(options.reference.name)
    except BerthError:  # In the cache, any name will do.
        options = options.model_copy(update={"name": "model"})
    options.check()
    return options


def _export_in(
    repository: Repository, name: str, revision: str, weights: bool = True, unchecked: bool = False
) -> Reference | None:
    """The newest intact version that was made from `revision` with no options.

    `unchecked` allows one whose tokenizer was never checked.
    """
    for version in reversed(repository.versions(name)):
        folder = repository.version_folder(name, version)
        with suppress(BerthError):
            manifest = read_manifest(folder)
            is_same = manifest.source.revision == revision and not manifest.settings
            if is_same and (unchecked or manifest.has_checked_tokenizer):
                verify_checksums(folder, manifest, None if weights else [TOKENIZER_FILE])
                if not manifest.has_checked_tokenizer:
                    logger.warning(
                        "%s@%d is from %s, which misread some tokenizers. "
                        "`berth export` makes a version that is checked.",
                        *(name, version, manifest.exported_by),
                    )
                return Reference(name, version)
    return None


def _cached(repository: Repository, wanted: str, settings: Settings) -> ResolvedModel | None:
    """A bare name finds a cached source, as programs load `OWNER/NAME` and later `NAME`."""
    name = wanted.partition("@")[0]
    caches = ExportCache(settings.cache_dir, repository).holding(name)
    found = [(cache, m.source.id) for cache in caches if (m := newest_manifest(cache, name))]
    # A removed model's name must not come to mean a candidate.
    if not found or settings.remote or used_versions(repository, name):
        return None
    (cache, source), *others = found
    if others:
        sources = " or ".join(sorted(source for _, source in found))
        raise ModelNotFoundError(
            f"there is no model {name!r} in {repository.root}. Give its source: {sources}."
        )
    logger.warning("%s is not in %s. Using the cached export of %s.", name, repository.root, source)
    return ResolvedModel(cache, _present(cache, wanted), source)
