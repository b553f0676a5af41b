"""The union of the labels of a model's versions."""

from functools import lru_cache
from pathlib import Path

from berth.errors import BerthError
from berth.repository.layout import MANIFEST_FILE, Repository, file_state
from berth.repository.manifest import read_manifest


def labels_of_versions(repository: Repository, name: str) -> frozenset[str]:
    """The labels of all readable versions. Stored zero-shot labels replace a model's own."""
    folders = (repository.version_folder(name, version) for version in repository.versions(name))
    return frozenset().union(*(_labels(f, file_state(f / MANIFEST_FILE)) for f in folders))


@lru_cache(maxsize=16_384)
def _labels(folder: Path, _state: object) -> frozenset[str]:
    """One version's labels. Cached, since a server asks for every version on every poll."""
    try:
        manifest = read_manifest(folder)
    except BerthError:
        return frozenset()
    return frozenset(manifest.defaults.get("labels") or manifest.labels)
