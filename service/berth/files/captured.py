"""Reads the files of `berth serve --capture`, while a server may still be adding to them."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from berth.capture_names import capture_files, is_capture_file
from berth.errors import BerthError, clip
from berth.files.json_rows import read_json_lines
from berth.files.rows import FileRow

logger = logging.getLogger(__name__)

# The user may give a task's folder, a model's folder, or the folder that --capture was given.
_DEPTHS = range(3)


@dataclass(frozen=True)
class _Part:
    """A file as far as it had been written."""

    path: Path
    inode: int
    size: int

    @property
    def is_intact(self) -> bool:
        try:
            found = self.path.stat()
        except OSError:
            return False
        return found.st_ino == self.inode and found.st_size >= self.size

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from iter(lambda: file.readline(self.size - file.tell()), b"")

    def lines(self) -> Iterator[str]:
        name = self.path.name
        lines = (line for piece in self.pieces() for line in piece.splitlines(keepends=True))
        for number, line in enumerate(lines, 1):
            if _is_cut_short(line):
                logger.warning("Line %d of %s is incomplete: skipping it.", number, name)
                return
            try:
                yield line.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise BerthError(
                    f"line {number} of {name} is not UTF-8. Save it as UTF-8."
                ) from error


class Snapshot:
    """A capture file, or a model's folder of them, as it is now. Later lines are never read."""

    def __init__(self, paths: list[Path], *, names_files: bool) -> None:
        stats = ((path, path.stat()) for path in paths)
        self._parts = [_Part(path, found.st_ino, found.st_size) for path, found in stats]
        self._names_files = names_files

    @classmethod
    def of(cls, path: Path) -> "Snapshot | None":
        """Take a snapshot. None if `path` is neither a capture file nor a folder of them."""
        if not path.is_dir():
            is_one = is_capture_file(path) and path.is_file() and _is_as_written(path)
            return cls([path], names_files=False) if is_one else None
        folders = sorted({file.parent for depth in _DEPTHS for file in capture_files(path, depth)})
        # Include files that were renamed to keep corrections, but not an editor's hidden files.
        paths = sorted(file for folder in folders for file in folder.glob("[!.]*.jsonl"))
        return cls(paths, names_files=True) if paths else None

    @property
    def is_intact(self) -> bool:
        """Whether no file has been deleted, replaced or shortened."""
        return all(part.is_intact for part in self._parts)

    def digest(self) -> str:
        """The SHA-256 of the snapshot, which leaves out lines that were added later."""
        hashed = hashlib.sha256()
        for part in self._parts:
            for piece in part.pieces():
                hashed.update(piece)
        return hashed.hexdigest()

    def check(self) -> None:
        if len(folders := dict.fromkeys(str(part.path.parent) for part in self._parts)) > 1:
            raise BerthError(
                "the folder holds the inputs of several models or tasks. "
                f"Give one of: {clip(', '.join(folders), 500)}"
            )

    def rows(self) -> Iterator[FileRow]:
        self.check()
        for part in self._parts:
            if not part.is_intact:
                raise BerthError(f"{part.path.name} has been deleted or replaced.")
            for row in read_json_lines(part.lines()):
                if self._names_files:
                    row.place = f"{row.place} of {part.path.name}"
                yield row


def _is_as_written(path: Path) -> bool:
    """Whether the file is still in capture's format. If not, it is read as an ordinary file."""
    with path.open("rb") as file:
        return file.read(2) == b'{"'


def _is_cut_short(line: bytes) -> bool:
    """Whether a line is half written. An editor may leave a whole last line with no newline."""
    if line.endswith((b"\n", b"\r")):
        return False
    return any(row.fault for row in read_json_lines(iter([line.decode(errors="replace")])))
