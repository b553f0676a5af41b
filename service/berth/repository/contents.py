"""A version's files, read into memory once, so that the bytes that are verified are the ones used.

Nothing is mapped: a mapped file that is overwritten changes the answers, and one that is
truncated kills the process with SIGBUS.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from berth.errors import BerthError
from berth.repository.manifest import Manifest

Contents = Mapping[str, NDArray[np.uint8]]
"""By file name."""


def read_verified(folder: Path, manifest: Manifest, names: Iterable[str]) -> Contents:
    contents = {}
    for name in names:
        path = folder / name
        if not path.is_file():
            raise BerthError(f"{path} is missing. Export the model again.")
        contents[name] = np.fromfile(path, np.uint8)
        if hashlib.sha256(contents[name].data).hexdigest() != manifest.checksums.get(name):
            raise BerthError(f"{path} has changed since it was exported. Export the model again.")
    return contents
