"""The output folder. It has no config.json, and so is no checkpoint, until the run is finished."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from berth.errors import BerthError

logger = logging.getLogger(__name__)

REPORT_FILE = "training.json"
HELD_OUT_FILE = "held_out.jsonl"

_WORK = "unfinished"
_LOCK = "berth-train.lock"
_SIGN = "berth-train"
_WHOLE = "whole"
_LAST_FILE = "config.json"
_CHANGES = {
    "source": "the source has",
    "data": "the data has",
    "held_out": "the held-out rows have",
}

Report = dict[str, Any]


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self.folder, self.work = folder, folder / _WORK
        self._staged = self.work / "model"

    def check(self, resume: bool) -> None:
        """Refuse a folder whose files the run would overwrite."""
        if not self.folder.exists():
            return
        if not self.folder.is_dir():
            raise BerthError(f"{self.folder} is a file. Give a new folder as --output.")
        if self._is_finished():
            if not resume or (self.work.exists() and not self._has_work()):
                raise BerthError(f"{self.folder} holds a trained model. Give another --output.")
            return
        own = {_WORK} if self._has_work() else set()
        # The run was stopped while moving these files.
        if own and (self._staged / _WHOLE).exists():
            own |= set((self._staged / _WHOLE).read_text().splitlines())
        if others := sorted({path.name for path in self.folder.iterdir()} - own):
            raise BerthError(
                f"{self.folder} holds other things, such as {others[0]}. "
                "Give a new or empty folder as --output."
            )
        if self._has_progress() and not resume:
            raise BerthError(
                f"{self.folder} holds an unfinished run. Add --resume, or delete it to start again."
            )

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Locks the folder. A run that fails before it saves anything leaves nothing behind."""
        existed = self.folder.exists()
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work / _LOCK, timeout=0).acquire()
        except Timeout as error:
            raise BerthError(f"another run is writing to {self.folder}.") from error
        with lock:
            (self.work / _SIGN).touch()  # The lock's own file may go when it is released.
            self.check(resume)
            if (self._staged / _WHOLE).exists():
                self._move_into_place()
            for path in self.work.glob("*/"):
                if not (path / _WHOLE).exists():
                    shutil.rmtree(path)
            try:
                yield
            finally:
                if self._is_finished() or not self._has_progress():
                    shutil.rmtree(self.work)
                else:
                    logger.info("%s is unfinished. Add --resume to continue.", self.folder)
                if not existed:
                    with suppress(OSError):
                        self.folder.rmdir()

    def earlier(self, run: Report) -> Report | None:
        """The report of an earlier run in this folder. Raises if its settings differ from `run`."""
        if not (self._is_finished() or self._has_progress()):
            return None
        path = (self.folder if self._is_finished() else self.work) / REPORT_FILE
        try:
            report: Report = json.loads(path.read_bytes())
            changed = [key for key, value in run.items() if report["run"][key] != value]
        except (ValueError, KeyError, TypeError) as error:
            raise BerthError(f"{path} is damaged. Give another --output.") from error
        if changed:
            what = _CHANGES.get(changed[0], f"--{changed[0].replace('_', '-')} has")
            raise BerthError(
                f"{what} changed since the run in {self.folder}, so it cannot be resumed. "
                "Use the same source, data and flags as before, or give another --output."
            )
        return report

    def begin(self, report: Report) -> None:
        _write(report, self.work)

    def mark_saved(self, step: int) -> None:
        (self.work / f"checkpoint-{step}" / _WHOLE).touch()

    def last_saved(self) -> Path | None:
        saved = (marker.parent for marker in self.work.glob(f"checkpoint-*/{_WHOLE}"))
        return max(saved, key=lambda path: int(path.name.rpartition("-")[2]), default=None)

    @contextmanager
    def finishing(self, report: Report) -> Iterator[Path]:
        """Yields a staging folder for the model, and then moves its files into the output."""
        self._staged.mkdir()
        yield self._staged
        _write(report, self._staged)
        names = "\n".join(path.name for path in self._staged.iterdir())
        (self.work / _WHOLE).write_text(names)
        (self.work / _WHOLE).rename(self._staged / _WHOLE)
        self._move_into_place()

    def _move_into_place(self) -> None:
        for path in sorted(self._staged.iterdir(), key=lambda path: path.name == _LAST_FILE):
            if path.name == _WHOLE:
                continue
            if (target := self.folder / path.name).exists():
                raise BerthError(f"{target} is in the way. Move it, and add --resume.")
            path.rename(target)

    def _is_finished(self) -> bool:
        return all((self.folder / name).exists() for name in (_LAST_FILE, REPORT_FILE))

    def _has_work(self) -> bool:
        """Whether the `unfinished` folder belongs to a run, and not to the user."""
        names = {path.name for path in self.work.iterdir()} if self.work.is_dir() else None
        return names is not None and (names <= {_LOCK} or _SIGN in names)

    def _has_progress(self) -> bool:
        return any(self.work.glob(f"*/{_WHOLE}"))


def _write(report: Report, folder: Path) -> None:
    (folder / REPORT_FILE).write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
