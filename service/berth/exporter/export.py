"""Exports one model, unless the repository already holds the same."""

import logging
import time

from berth.errors import BerthError
from berth.exporter.options import ExportOptions
from berth.exporter.sources.layout import check_says_its_task
from berth.exporter.sources.locating import locate_checkpoint, locate_onnx, pinned_commit
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import read_manifest, verify_checksums

logger = logging.getLogger(__name__)


def export(
    repository: Repository, options: ExportOptions, *, skip_if_current: bool = False
) -> Reference:
    options.check()
    commit = None if options.tokenizer else pinned_commit(options.source)
    if skip_if_current and commit and (current := _current(repository, options, commit)):
        return current
    logger.info("Reading %s", options.source)
    locate = locate_onnx if options.is_onnx_file else locate_checkpoint
    found = locate(options.source, options.tokenizer)
    if skip_if_current and (current := _current(repository, options, found.source.revision)):
        return current

    if not (options.task or found.base):
        check_says_its_task(found.path)
    started = time.perf_counter()
    # Imported late: transformers takes seconds to load, and a skipped export has no use for it.
    from berth.exporter.build import build_and_publish

    published = build_and_publish(repository, options, found)
    seconds = time.perf_counter() - started
    logger.info("Published %s to %s in %.1f s", published, repository.root, seconds)
    return published


def _current(repository: Repository, options: ExportOptions, revision: str) -> Reference | None:
    """The wanted version, or else the newest, if it was made from this revision in this way."""
    name = options.reference.name
    version = options.version or max(repository.versions(name), default=None)
    if version is None:
        return None
    folder = repository.version_folder(name, version)
    try:
        manifest = read_manifest(folder)
        if (manifest.source.revision, manifest.settings) != (revision, options.settings):
            return None
        verify_checksums(folder, manifest)
    except BerthError:
        return None
    logger.info("%s is up to date", current := Reference(name, version))
    if not manifest.has_checked_tokenizer:
        logger.warning(
            "%s is from %s, which misread some tokenizers. "
            "`berth export`, with no --if-changed or --plan, makes a version that is checked.",
            *(current, manifest.exported_by),
        )
    return current
