"""Changes to a repository: one writer at a time, and each change in one durable rename.

Triton takes every folder in the root for a model, so what is being written is a plain file.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from berth.disks import writing_to

STAGING = ".staging"

_LOCK_FILE = ".lock"


@contextmanager
def sole_writer(root: Path) -> Iterator[None]:
    with writing_to(root, "remove a version that you no longer need"), FileLock(root / _LOCK_FILE):
        _sweep(root)
        try:
            yield
        finally:
            _sweep(root)


def _sweep(root: Path) -> None:
    """Delete staging files. Under the lock, they belong to this writer or to a killed one."""
    for path in [*root.glob(f"{STAGING}*"), *root.glob(f"[!.]*/{STAGING}")]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def stage_file(source: Path, root: Path) -> Path:
    staged = root / f"{STAGING}.{source.name}"
    shutil.move(source, staged)
    return _finished(staged)


def stage_link(source: Path, root: Path) -> Path:
    """Stage a hard link, so that two versions share a file, or a copy if linking fails."""
    staged = root / f"{STAGING}.{source.name}"
    try:
        staged.hardlink_to(source.resolve())
    except OSError:
        return _finished(shutil.copyfile(source, staged))
    return staged


def stage_bytes(content: bytes, name: str, root: Path) -> Path:
    staged = root / f"{STAGING}.{name}"
    staged.write_bytes(content)
    return _finished(staged)


def replace_file(target: Path, content: bytes, root: Path) -> None:
    """Replace a file atomically. An unchanged file is not written, so a full disk is no error."""
    with suppress(OSError):
        if target.read_bytes() == content:
            return
    rename_durably(stage_bytes(content, target.name, root), target)


def _finished(staged: Path) -> Path:
    staged.chmod(0o644)  # The server often runs as another user.
    _sync(staged)
    return staged


def rename_durably(source: Path, target: Path) -> None:
    _sync(source)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
