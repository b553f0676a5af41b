"""Says which disk is full. A failed write names no file, and a failed copy names its source."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import gettempdir

from berth.errors import BerthError

_NO_SPACE, _NO_QUOTA = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
# Rust and C++ libraries pass on only the OS's error text, and NumPy has its own wording.
_IS_FULL = re.compile(rf"{_NO_SPACE}|{_NO_QUOTA}|Not enough free space|requested and \d+ written")


class DiskFullError(BerthError):
    """A write failed for lack of space, or of quota."""


@contextmanager
def writing_to(folder: Path | str, fix: str) -> Iterator[None]:
    """Raise a `DiskFullError` that names `folder` if the block runs out of disk space.

    `fix` completes the sentence "Free some space, or ...".
    """
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        if not (reason := _lack_of_space(error, folder)):
            raise
        raise DiskFullError(
            f"cannot write to {folder}: {reason}. Free some space, or {fix}."
        ) from error


def writing_to_tmpdir() -> AbstractContextManager[None]:
    return writing_to(gettempdir(), "set TMPDIR to a folder on another disk")


def _lack_of_space(error: BaseException | None, folder: Path | str) -> str | None:
    """The OS's error text, if `error` may have come from a full disk under `folder`."""
    while error:
        path = getattr(error, "filename2", None) or getattr(error, "filename", None)
        if path and not Path(os.path.abspath(str(path))).is_relative_to(os.path.abspath(folder)):
            return None
        if words := _IS_FULL.search(str(error)):
            return _NO_QUOTA if words[0] == _NO_QUOTA else _NO_SPACE
        error = error.__cause__ or error.__context__
    return None
