"""The capture folder, `MODEL/TASK/capture-TIME.jsonl`, kept private and within its size.

Any number of processes may share one. They take turns under a lock on one file, which also holds
the bytes in use, so that the folder is measured only when it seems full.
"""

import fcntl
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from berth.capture_names import capture_files, files_of_day, name_at
from berth.errors import BerthError

_LOCK_FILE = ".lock"
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700
# Room is made by deleting whole files, so each is a small part of the total.
_LEAST_FILES = 16
_MOST_FILE_BYTES = 64 * 1024 * 1024
_USAGE_DIGITS = 20


def prepare_capture_folder(folder: str | None) -> None:
    """Makes the folder as a server starts, and refuses one that it cannot write to."""
    if folder is None:
        return
    root = Path(folder)
    try:
        root.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
        os.close(_open(root / _LOCK_FILE, os.O_CREAT))
    except OSError as error:
        cause = "it is a file" if root.is_file() else error.strerror
        raise BerthError(f"--capture: cannot write to the folder {root}: {cause}.") from error


class CaptureFolder:
    """Appends lines to each model's newest file. It deletes only files that have its own names.

    A root that has gone is not made again, since it may be a volume that was unmounted.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self.root, self._max_bytes = root, max_bytes
        self.file_bytes = min(max_bytes // _LEAST_FILES, _MOST_FILE_BYTES)
        """The most that a file, and so a line, may hold."""
        self._has_measured = False

    def append(self, model: str, task: str, data: bytes) -> Iterator[int]:
        """Writes whole lines, a file's worth at a time, and yields how many each time."""
        start = 0
        while start < len(data):
            stop = data.rindex(b"\n", start, start + self.file_bytes) + 1
            with self._reserving(stop - start):
                for folder in (self.root / model, self.root / model / task):
                    folder.mkdir(_PRIVATE_FOLDER, exist_ok=True)
                self._write(folder, data[start:stop])
            yield data.count(b"\n", start, stop)
            start = stop

    @contextmanager
    def _reserving(self, size: int) -> Iterator[None]:
        """Holds the lock, with room for `size` more bytes."""
        lock = _open(self.root / _LOCK_FILE, os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            noted = os.pread(lock, _USAGE_DIGITS, 0)
            used = int(noted) if self._has_measured and noted.isdigit() else self._max_bytes
            if used + size > self._max_bytes:
                used, self._has_measured = self._make_room(size), True
            # Before the write, so that a crash leaves the figure too high and never too low.
            os.pwrite(lock, b"%0*d" % (_USAGE_DIGITS, used + size), 0)
            yield
        finally:
            os.close(lock)

    def _make_room(self, size: int) -> int:
        """Measures the folder, deletes files if `size` does not fit, and returns the bytes in use.

        The model that takes the most loses its oldest file, so a busy one never evicts a quiet one.
        """
        files: defaultdict[Path, deque[tuple[Path, int]]] = defaultdict(deque)
        used: Counter[Path] = Counter()
        for path in capture_files(self.root, depth=2):
            with suppress(FileNotFoundError):
                files[path.parent].append((path, own := path.lstat().st_size))
                used[path.parent] += own
        if used.total() + size > self._max_bytes:
            while used.total() + self.file_bytes > self._max_bytes:
                [(largest, _)] = used.most_common(1)
                path, own = files[largest].popleft()
                path.unlink(missing_ok=True)
                used[largest] -= own
        return used.total()

    def _write(self, folder: Path, data: bytes) -> None:
        now = datetime.now(UTC)
        path = max(files_of_day(folder, now), default=None)
        if not (path and self._takes(path, len(data))):
            path = folder / name_at(now)
        with open(_open(path, os.O_CREAT | os.O_APPEND), "ab", buffering=0) as file:
            before, left = file.tell(), memoryview(data)
            try:
                while left:
                    left = left[file.write(left) :]
            except OSError:  # A full disk must not leave half of a line.
                if before:
                    file.truncate(before)
                else:
                    path.unlink()
                raise

    def _takes(self, path: Path, size: int) -> bool:
        """Whether a file has room, is still private, and was not cut short by a crash."""
        with suppress(OSError), open(_open(path), "rb") as file:
            if (found := os.fstat(file.fileno())).st_size + size > self.file_bytes:
                return False
            if found.st_mode & 0o077:  # An editor, or a volume's fsGroup, has opened it to others.
                os.fchmod(file.fileno(), _PRIVATE_FILE)
            file.seek(-1, os.SEEK_END)
            return file.read(1) == b"\n"
        return False


def _open(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, _PRIVATE_FILE)
