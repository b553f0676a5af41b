"""Publishes a version's weights again, with other defaults."""

import time

from berth.engine.model import load_tensorizer
from berth.exporter.defaults import Changes
from berth.repository.layout import TOKENIZER_FILE, Reference, Repository
from berth.repository.manifest import Manifest, read_manifest, verify_checksums
from berth.repository.publishing import check_writable, publish_linked


def configure(
    repository: Repository,
    source: Reference,
    changes: Changes,
    *,
    stage: bool,
    earlier: Manifest | None = None,
) -> Reference:
    """Publishes a new version with the files of `source`. The weights are not read or copied.

    The new version keeps the defaults of `source`, or those of `earlier` if an export gives it.
    """
    folder = repository.version_folder(source.name, source.version or 0)
    verify_checksums(folder, original := read_manifest(folder), [TOKENIZER_FILE])
    check_writable(repository, source.name)
    manifest = changes.checked(original, earlier or original, load_tensorizer(folder, original))
    manifest.staged, manifest.created = stage, int(time.time())
    manifest.configured = earlier is None
    return publish_linked(repository, source, manifest)
