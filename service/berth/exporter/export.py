"""Exports one model, and can skip the export if the repository is already up to date."""

import logging
import time
from collections.abc import Iterator

from huggingface_hub.constants import HF_HUB_CACHE

from berth.disks import writing_to
from berth.errors import BerthError
from berth.exporter.configure import configure
from berth.exporter.defaults import Changes, carried_from, report_stored
from berth.exporter.options import ExportOptions
from berth.exporter.sources.layout import check_says_its_task
from berth.exporter.sources.locating import locate_checkpoint, locate_onnx, pinned_commit
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import Manifest, read_manifest, verify_checksums
from berth.repository.promoting import how_to_make_live
from berth.repository.publishing import check_writable
from berth.repository.releases import read_release

logger = logging.getLogger(__name__)


def export(
    repository: Repository, options: ExportOptions, *, skip_if_current: bool = False
) -> Reference:
    options.check()
    changes, name = Changes.of(options.defaults, options.prompts), options.reference.name
    commit = None if options.tokenizer else pinned_commit(options.source)
    if skip_if_current and commit and (reused := _reused(repository, options, changes, commit)):
        return reused
    if not skip_if_current:  # Fail before the download. A skipped export needs no write access.
        check_writable(repository, name)
    logger.info("Reading %s", options.source)
    with writing_to(HF_HUB_CACHE, "set HF_HOME to a folder on another disk"):
        if options.is_onnx_file:
            found = locate_onnx(options.source, options.tokenizer)
        else:
            found = locate_checkpoint(
                options.source, options.tokenizer, options.route, has_task=bool(options.task)
            )
    if skip_if_current:
        if reused := _reused(repository, options, changes, found.source.revision):
            return reused
        check_writable(repository, name)

    if not (options.task or found.base or found.stack):
        check_says_its_task(found.path)
    started = time.perf_counter()
    # Imported late: transformers takes seconds to load, and a skipped export has no use for it.
    from berth.exporter.build import build_and_publish

    published = build_and_publish(repository, options, changes, found)
    report_published(repository, published, started, stage=options.stage)
    return published


def report_published(
    repository: Repository, published: Reference, started: float, *, stage: bool
) -> None:
    """Logs what a new version stores, and how to make it live if it is not."""
    seconds = time.perf_counter() - started
    logger.info("Published %s to %s in %.1f s", published, repository.root, seconds)
    name, version = published.name, published.version or 0
    report_stored(published, manifest := read_manifest(repository.version_folder(name, version)))
    if manifest.staged:
        say = logger.info if stage else logger.warning
        say("%s is staged. %s", published, how_to_make_live(repository, name, version))


def _reused(
    repository: Repository, options: ExportOptions, changes: Changes, revision: str
) -> Reference | None:
    """Returns a version that makes the export unnecessary, or None.

    If only the defaults differ, this publishes a new version that reuses the existing weights.
    """
    name, started = options.reference.name, time.perf_counter()
    same_weights = []
    for version, manifest in _made_from(repository, options, revision):
        same_weights.append(version)
        if changes.are_in(manifest):
            logger.info("%s is up to date", current := Reference(name, version))
            if not options.stage and read_release(repository, name).live != version:
                advice = how_to_make_live(repository, name, version)
                logger.warning("%s is not live. %s", current, advice)
            return current
    if options.version or not same_weights:
        return None
    # New defaults must not make live the weights that were staged or rolled back.
    stage = options.stage or read_release(repository, name).live not in same_weights
    source, earlier = Reference(name, same_weights[0]), carried_from(repository, name)
    published = configure(repository, source, changes, stage=stage, earlier=earlier)
    report_published(repository, published, started, stage=options.stage)
    return published


def _made_from(
    repository: Repository, options: ExportOptions, revision: str
) -> Iterator[tuple[int, Manifest]]:
    """Yields the versions that were exported from `revision` with the same settings.

    It looks at --version if that is given. Otherwise it looks at the newest version, and goes on
    past staged and configured ones. It ignores rollbacks, so that a job that runs again does not
    undo one.
    """
    name = options.reference.name
    for version in [options.version] if options.version else reversed(repository.versions(name)):
        folder = repository.version_folder(name, version)
        try:
            manifest = read_manifest(folder)
            if manifest.was_made_from(revision, options.settings):
                verify_checksums(folder, manifest)
                yield version, manifest
        except BerthError:
            return
        if not (manifest.staged or manifest.configured):
            return
