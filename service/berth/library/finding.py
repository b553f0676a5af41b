"""Which model a name or a source stands for."""

from pathlib import Path

from berth.errors import BerthError, ModelNotFoundError, clip
from berth.exporter.options import ExportOptions
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import newest_manifest


def find_model(repository: Repository, wanted: str) -> Reference:
    """A name in the repository, or else a folder or hub id, which is exported if it is new."""
    name, names = wanted.partition("@")[0], repository.names()
    if name in names:
        reference, versions = Reference.parse(wanted), repository.versions(name)
        if reference.version not in (None, *versions):
            listed = ", ".join(map(str, versions))
            raise ModelNotFoundError(f"there is no model {reference}. Versions: {listed}.")
        return reference
    if "/" in name or (wanted and Path(wanted).expanduser().is_dir()):
        return _exported(repository, ExportOptions.model_validate({"source": wanted}))
    known = f"Models: {', '.join(names)}." if names else "Add one with: berth export SOURCE"
    raise ModelNotFoundError(f"there is no model {clip(wanted)!r} in {repository.root}. {known}")


def _exported(repository: Repository, options: ExportOptions) -> Reference:
    from berth.exporter.export import export

    options.check()
    name = options.reference.name
    # A server would take up a default export in place of the one that the user shaped.
    if (newest := newest_manifest(repository, name)) and newest.settings:
        raise BerthError(
            f"{name} was exported with options ({', '.join(newest.settings)}). "
            f"To use it as it is, give its name: {name}"
        )
    return export(repository, options, skip_if_current=True)
