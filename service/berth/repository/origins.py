"""Whether two versions came from the same source: one hub id, or one folder or file."""

import os
from pathlib import Path

from berth.repository.layout import Repository
from berth.repository.manifest import Source


def with_paths(source: Source, repository: Repository) -> Source:
    """Record a local source's paths. The relative path survives a move of the whole project."""
    if not (path := Path(source.id).expanduser()).exists():
        return source
    absolute = os.path.abspath(path)
    paths = [absolute, os.path.relpath(absolute, repository.root.resolve())]
    return source.model_copy(update={"paths": paths})


def is_same_source(earlier: Source, new: Source, repository: Repository) -> bool:
    """Whether two sources have the same content, hub id or local path."""
    if earlier.revision == new.revision:
        return True
    if not new.paths:
        return not earlier.paths and earlier.id.lower() == new.id.lower()
    places = {os.path.realpath(path) for path in _possible_paths(earlier, repository)}
    return os.path.realpath(new.paths[0]) in places


def _possible_paths(source: Source, repository: Repository) -> list[Path]:
    root = repository.root.resolve()
    if source.paths or not source.revision.startswith("sha256:"):
        return [root / path for path in source.paths]
    # Before 0.4.0, only what the user typed was kept. Today's working directory says nothing of
    # where that was typed, but the default repository lies in that directory.
    return [root.parent / os.path.expanduser(source.id)]
