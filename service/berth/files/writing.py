"""Output files, which appear whole or not at all."""

import csv
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from berth.errors import BerthError
from berth.files.journal import Journal
from berth.files.json_text import to_json
from berth.files.reading import EXTENSIONS, DataFile

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]\s*\S")
_SIGNED_NUMBER = re.compile(r" *[-+][0-9.,]+([eE][-+]?[0-9]+)?%? *")


class OutputFile:
    def __init__(self, path: Path, source: DataFile | None, format: str | None = None) -> None:
        """Check the output path now, so that a mistake does not surface after all the work.

        `format` is for a path whose extension names none.
        """
        if not (format := format or EXTENSIONS.get(path.suffix.lower())):
            raise BerthError(f"--output must end in one of: {', '.join(EXTENSIONS)}.")
        if path.exists() and not path.is_file():
            raise BerthError(f"--output {path} is not a plain file.")
        if source and source.is_at(path):
            raise BerthError("--output is the input file. Give another name.")
        if not path.parent.is_dir():
            raise BerthError(f"--output: there is no folder {path.parent}.")
        if not os.access(path.resolve().parent, os.W_OK):
            raise BerthError(f"--output: cannot write to the folder {path.resolve().parent}.")
        self._source = source
        self._format = format
        self._path = path.resolve() if path.is_symlink() else path
        self.journal_path = self._path.with_name(f"{self._path.name}.partial")
        self._parquet_source = source.path if source and source.named_format == "parquet" else None
        if self._format == "parquet":
            import_module("berth.files.parquet")

    def check_journal(self, run: Mapping[str, Any], *, resume: bool) -> None:
        """Raise now if `writing` would refuse the existing journal."""
        if self.journal_path.exists():
            Journal(self.journal_path, run, resume=resume).close()

    @contextmanager
    def writing(
        self, run: Mapping[str, Any], *, resume: bool, last: Sequence[str]
    ) -> Iterator[Journal]:
        """Rows go to a journal, and become the output if the block ends well.

        A table ends with the columns of `last`, even when no row has them.
        """
        path = self.journal_path
        self._keep_private(path)
        with closing(Journal(path, run, resume=resume)) as journal:
            try:
                yield journal
                self._publish(journal, last)
            except BaseException:
                if not journal.has_rows():
                    path.unlink()
                raise
            path.unlink()

    def _publish(self, journal: Journal, last: Sequence[str]) -> None:
        staged = self._path.with_name(f".{self._path.name}.tmp")
        added = [*(name for name in journal.added_columns if name not in last), *last]
        try:
            self._keep_private(staged)
            if self._format == "parquet":
                from berth.files.parquet import write_parquet

                write_parquet(staged, journal, added, self._parquet_source)
            else:
                with staged.open("w", encoding="utf-8", errors="backslashreplace", newline="") as f:
                    self._write_text(f, journal, added)
            with staged.open("rb") as file:
                os.fsync(file.fileno())
            if self._source:
                self._source.check_unchanged()
            if self._path.exists():
                shutil.copymode(self._path, staged)
            staged.replace(self._path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(self._path)) from error
        finally:
            staged.unlink(missing_ok=True)

    def _keep_private(self, path: Path) -> None:
        """Creates a file that only its owner can read, if it will hold captured texts."""
        if self._source and self._source.captured:
            path.touch(0o600)

    def _write_text(self, file: TextIO, journal: Journal, added: list[str]) -> None:
        records = (cells | more for cells, more in journal.entries())
        if self._format == "jsonl":
            file.writelines(f"{to_json(record)}\n" for record in records)
        elif self._format == "json":
            file.writelines(f"{',' if n else '['}\n{to_json(r)}" for n, r in enumerate(records))
            file.write("\n]\n")
        else:
            columns = [*journal.columns, *added]
            writer = csv.writer(file, delimiter="\t" if self._format == "tsv" else ",")
            writer.writerow(map(spreadsheet_cell, columns))
            writer.writerows(map(spreadsheet_cell, map(r.get, columns)) for r in records)


def spreadsheet_cell(value: object) -> str:
    """Format a CSV cell. A leading apostrophe stops a spreadsheet from running it as a formula."""
    if not isinstance(value, str):
        return "" if value is None else to_json(value)
    return f"'{value}" if _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value) else value
