"""A version's files, read into memory once, so that the bytes that are verified are the ones used.

Nothing is mapped: a mapped file that is overwritten changes the answers, and one that is
truncated kills the process with SIGBUS.
"""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from berth.errors import BerthError
from berth.repository.manifest import Manifest

_CHUNK_BYTES = 8 * 1024 * 1024

Contents = Mapping[str, NDArray[np.uint8]]
"""By file name."""


def read_verified(folder: Path, manifest: Manifest, names: Iterable[str]) -> Contents:
    contents = {}
    for name in names:
        path = folder / name
        if not path.is_file():
            raise BerthError(f"{path} is missing. Export the model again.")
        contents[name], checksum = _read(path)
        if checksum != manifest.checksums.get(name):
            raise BerthError(f"{path} has changed since it was exported. Export the model again.")
    return contents


def _read(path: Path) -> tuple[NDArray[np.uint8], str]:
    """The bytes and their SHA-256. One chunk is hashed while the next is read."""
    content, digest = np.empty(path.stat().st_size, np.uint8), hashlib.sha256()
    with path.open("rb") as file, ThreadPoolExecutor(1) as hasher:
        for start in range(0, len(content), _CHUNK_BYTES):
            chunk = content.data[start : start + _CHUNK_BYTES]
            file.readinto(chunk)
            hasher.submit(digest.update, chunk)
    return content, digest.hexdigest()
