"""The output folder of `berth predict`, which holds only whole and current outputs.

Its hidden work folder has these files for each output, named by a digest of the output's name:

- `.done`, a record of the input, model and options that made the output;
- `.held`, the output itself, while it is stale or has no record yet;
- `.held.partial`, the journal of an unfinished run;
- `.lock`, so that several runs can share a folder.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from berth.errors import BerthError
from berth.files.folders import Input
from berth.files.reading import EXTENSIONS, DataFile
from berth.files.writing import OutputFile
from berth.repository.manifest import sha256

_WORK = ".berth-predict"
_ADVICE = "Move it, or give another --output."


@dataclass(frozen=True)
class Record:
    """How one output was made."""

    name: str
    input_path: str
    input_digest: str
    settings_digest: str
    output_digest: str
    rows: int
    failed: int
    truncated: int


class OutputFolder:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        """`settings` is all that decides an output, apart from its input."""
        self.path, self.work = path, path / _WORK
        self.settings_digest = _digest(json.dumps(settings, sort_keys=True, default=str))
        self.work.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def claim(self, source: Input) -> Iterator["Output"]:
        """Keeps other runs from this input's output."""
        stem = self.work / _digest(str(source.output_name))[:32]
        try:
            lock = FileLock(stem.with_suffix(".lock"), timeout=0).acquire()
        except Timeout:
            raise BerthError(f"another run is writing {self.path / source.output_name}.") from None
        with lock:
            yield Output(self, source, stem)

    def left_over(self, inputs: list[Input]) -> list[Path]:
        """The outputs of other inputs, where the input is gone or the settings were not these."""
        own = {str(each.output_name) for each in inputs}
        return sorted(
            self.path / record.name
            for record in filter(None, map(_read_record, self.work.glob("*.done")))
            if record.name not in own and (self.path / record.name).exists()
            if record.settings_digest != self.settings_digest
            or not os.path.exists(record.input_path)
        )

    def set_aside(self) -> list[Path]:
        """Where the stale outputs lie that no run has replaced yet."""
        return sorted(self.work.glob("*.held"))


class Output:
    """One input's output, for a run that has claimed it."""

    def __init__(self, folder: OutputFolder, source: Input, stem: Path) -> None:
        self.path = folder.path / source.output_name
        self._source, self._settings_digest = source, folder.settings_digest
        self._record, self._held = stem.with_suffix(".done"), stem.with_suffix(".held")

    def settle(self) -> Record | None:
        """The record of a current output, or None if the input must be scored.

        A stale output is set aside, and not deleted. So a run with a mistaken flag loses nothing:
        the next run with the earlier flags puts the output back.
        """
        record = _read_record(self._record)
        if os.path.lexists(self.path):
            self._check_is_replaceable(record)
            is_current = False
            try:
                is_current = self._is_current(record)
            finally:  # An input that cannot be read has no current output either.
                if not is_current:
                    self.path.replace(self._held)
            return record if is_current else None
        if record and _wrote(record, self._held):
            self._check_has_same_input(record)
            if self._is_current(record):
                self._put_in_place()
                return record
        return None

    def file(self, source: DataFile, run: Mapping[str, Any]) -> OutputFile:
        """Where the rows are written. It keeps an unfinished run only if that is the same `run`."""
        file = OutputFile(self._held, source, EXTENSIONS[self.path.suffix.lower()])
        try:
            file.check_journal(run, resume=True)
        except BerthError:
            file.journal_path.unlink()
        return file

    def finish(self, input_digest: str, rows: int, failed: int, truncated: int) -> Record:
        """After `file` is written. The record comes first, so that no output is without one."""
        record = Record(
            name=str(self._source.output_name),
            input_path=os.path.abspath(self._source.path),
            input_digest=input_digest,
            settings_digest=self._settings_digest,
            output_digest=sha256(self._held),
            rows=rows,
            failed=failed,
            truncated=truncated,
        )
        with self._record.open("w", encoding="ascii") as file:
            json.dump(asdict(record), file)
            file.flush()
            os.fsync(file.fileno())
        self._put_in_place()
        return record

    def _is_current(self, record: Record | None) -> bool:
        if not record or record.settings_digest != self._settings_digest:
            return False
        return self._source.path.is_file() and sha256(self._source.path) == record.input_digest

    def _check_is_replaceable(self, record: Record | None) -> None:
        """Refuse to lose a user's own file, their edits, or the output of another input."""
        if not record:
            raise BerthError(f"{self.path} is in the way, and Berth has no record of it. {_ADVICE}")
        if not _wrote(record, self.path):
            raise BerthError(f"{self.path} has changed since Berth wrote it. {_ADVICE}")
        self._check_has_same_input(record)

    def _check_has_same_input(self, record: Record) -> None:
        earlier, now = Path(record.input_path), self._source.path
        if earlier.is_file() and not earlier.samefile(now) and sha256(now) != record.input_digest:
            raise BerthError(f"{self.path} is the output of {earlier}. Give another --output.")

    def _put_in_place(self) -> None:
        if os.path.lexists(self.path):
            raise BerthError(f"{self.path} is in the way. Move it, and run the command again.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._held.replace(self.path)


def is_output_folder(path: Path) -> bool:
    return (path / _WORK).is_dir()


def _wrote(record: Record | None, path: Path) -> bool:
    return record is not None and path.is_file() and sha256(path) == record.output_digest


def _read_record(path: Path) -> Record | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Record(**json.loads(path.read_bytes()))
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
