"""Resolves a name or a source to a model. A lookup never changes the repository."""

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
from berth.repository.manifest import Manifest, read_manifest, verify_checksums
from berth.repository.releases import read_release


@dataclass(frozen=True)
class ResolvedModel:
    repository: Repository
    reference: Reference
    """Always has a version, so that a damaged live version fails instead of falling back."""
    source: str | None = None
    """Set for a cached export, whose `reference` may name another model in the repository."""

    def preview(self) -> tuple[Path, Manifest]:
        """The version's folder and manifest. Its weights are not read."""
        folder = self.repository.version_folder(self.reference.name, self.reference.version or 0)
        try:
            verify_checksums(folder, manifest := read_manifest(folder), [TOKENIZER_FILE])
        except BerthError as error:
            raise BerthError(f"{self.reference} cannot be loaded: {error}") from error
        return folder, manifest


@contextmanager
def find_model(repository: Repository, wanted: str, settings: Settings) -> Iterator[ResolvedModel]:
    """Finds a name in the repository, or else a folder or hub id, which is exported if needed.

    Load the model before the block ends.
    """
    name, names = wanted.partition("@")[0], repository.names()
    with ExitStack() as in_use:
        if name in names:
            yield ResolvedModel(repository, _present(repository, wanted))
        elif "/" in name or (wanted and Path(wanted).expanduser().is_dir()):
            yield _exported(repository, wanted, settings, in_use)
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
    if reference.version:
        return reference
    if not (candidates := read_release(repository, reference.name).candidates):
        raise ModelNotFoundError(
            f"{reference} has no live version. Give one as {reference}@VERSION: {listed}."
        )
    return Reference(reference.name, candidates[0])


def _exported(
    repository: Repository, source: str, settings: Settings, in_use: ExitStack
) -> ResolvedModel:
    from berth.exporter.export import export
    from berth.exporter.sources.locating import locate, pinned_commit

    options = _default_export(source)
    name, is_remote = options.reference.name, settings.remote
    revision = pinned_commit(source) or locate(source)[1].revision
    if same := _export_in(repository, name, revision, weights=not is_remote):
        return ResolvedModel(repository, same)
    if is_remote:
        raise BerthError(
            f"--backend {settings.backend} runs only what is in {repository.root}, which does not "
            f"hold {source} as it is now. Leave out --backend, or deploy it first with: "
            "berth export"
        )
    with ExportCache(settings.cache_dir).claim(source, revision, in_use) as cache:
        if not (reference := _export_in(cache, name, revision)):
            start_backend(settings).close()  # Fail before the export if the backend cannot start.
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
    repository: Repository, name: str, revision: str, weights: bool = True
) -> Reference | None:
    """Finds the newest intact version that equals an export of `revision` with no options."""
    from berth.exporter.defaults import Changes

    for version in reversed(repository.versions(name)):
        folder = repository.version_folder(name, version)
        with suppress(BerthError):
            manifest = read_manifest(folder)
            is_plain = manifest == Changes({}, {}).applied(manifest, None)
            if is_plain and manifest.was_made_from(revision, settings={}):
                verify_checksums(folder, manifest, None if weights else [TOKENIZER_FILE])
                return Reference(name, version)
    return None
