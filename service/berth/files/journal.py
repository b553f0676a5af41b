"""`OUTPUT.partial`: the rows that a run has finished, from which its output is made at the end."""

import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from berth.errors import BerthError
from berth.files.json_text import encoded, from_json, to_json
from berth.files.rows import Cells, FileRow

_NOTICE = "An unfinished run of berth predict. Run it again with --resume to carry on."


class Journal:
    """A JSON Lines file: a line that describes the run, then each row's cells and predictions."""

    def __init__(self, path: Path, run: Mapping[str, Any], *, resume: bool) -> None:
        self.path = path
        self.rows = 0
        self.columns: dict[str, None] = {}
        self.added_columns: dict[str, None] = {}
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise BerthError(f"another run is writing {path}. Wait for it to end.") from None
        try:
            self._begin(run, resume)
        except BaseException:
            self.close()
            raise

    def replay(self, rows: Iterator[FileRow]) -> Iterator[Cells]:
        """Consume the finished rows, and yield the cells that were added to each."""
        end = self._file.tell()
        for line in self._file:
            if (entry := _whole(line)) is None:
                break
            row = next(rows, None)
            if row is None or not line.startswith(_line(row.cells, None).removesuffix(b"null]\n")):
                raise self._changed("input")
            end += len(line)
            self._count(*entry)
            yield entry[1]
        self._file.truncate(end)  # The last line may be cut short.

    def append(self, cells: Cells, added: Cells) -> None:
        self._write(_line(cells, added))
        self._count(cells, added)

    def entries(self, parse: Callable[[str], Any] = from_json) -> Iterator[tuple[Cells, Cells]]:
        with self.path.open("rb") as file:
            file.readline()
            yield from (parse(line.decode()) for line in file)

    def has_rows(self) -> bool:
        with self.path.open("rb") as file:
            return bool(file.readline() and file.readline())

    def close(self) -> None:
        with suppress(OSError):  # A write that failed is tried again here.
            self._file.close()

    def _begin(self, run: Mapping[str, Any], resume: bool) -> None:
        self._file.seek(0)
        first = self._file.readline()
        if not self._file.peek(1) and (not first or _NOTICE.encode().startswith(first[2:20])):
            self._file.truncate(0)
            self._write(encoded(to_json([_NOTICE, run])) + b"\n")
            return
        heading = _whole(first)
        if not heading or heading[0] != _NOTICE:
            raise BerthError(f"{self.path} is in the way, and is not Berth's. Move it.")
        if not resume:
            raise BerthError(
                f"{self.path} holds an unfinished run. Add --resume to carry on, or delete it."
            )
        for what, now in run.items():
            if heading[1].get(what) != from_json(to_json(now)):
                raise self._changed(what)

    def _changed(self, what: str) -> BerthError:
        return BerthError(
            f"cannot resume: {self.path} was not made with the same {what}. "
            "Undo the change, or delete that file to start again."
        )

    def _write(self, line: bytes) -> None:
        try:
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(self.path)) from error

    def _count(self, cells: Cells, added: Cells) -> None:
        self.rows += 1
        self.columns |= dict.fromkeys(cells)
        self.added_columns |= dict.fromkeys(added)


def _line(cells: Cells, added: Cells | None) -> bytes:
    return encoded(to_json([cells, added])) + b"\n"


def _whole(line: bytes) -> Any:
    try:
        entry = from_json(line.decode()) if line.endswith(b"\n") else None
    except ValueError:
        return None
    return entry if isinstance(entry, list) and len(entry) == 2 else None
