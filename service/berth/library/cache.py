"""The cache of exports that were made only to try a model. No server reads them.

`exports/SOURCE/REVISION` is a repository of its own, so two folders of one name never collide, and
a folder may change its task.
"""

import fcntl
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from berth import __version__
from berth.repository.layout import Repository

logger = logging.getLogger(__name__)


class ExportCache:
    def __init__(self, cache_dir: Path) -> None:
        self._root = cache_dir / "exports"

    @contextmanager
    def claim(self, source: str, revision: str, in_use: ExitStack) -> Iterator[Repository]:
        """Locks the cache of `source`, removes its other revisions, and yields this one's folder.

        No other run removes this revision until `in_use` is closed.
        """
        folder = Path(source).expanduser()
        home = self._root / _digest(folder.resolve() if os.path.isdir(folder) else source)
        if not _make_writable(home):
            logger.warning("Cannot write to %s, so the export is not kept.", self._root)
            home = Path(in_use.enter_context(TemporaryDirectory(prefix="berth-")))
        with _locked(home, fcntl.LOCK_EX):
            root = home / _digest(f"{revision} {__version__}")
            root.mkdir(exist_ok=True)
            in_use.enter_context(_locked(root, fcntl.LOCK_SH))
            for other in set(home.glob("*/")) - {root}:
                with suppress(BlockingIOError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(other)
            yield Repository(root)


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _make_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def _digest(place: Path | str) -> str:
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:16]
