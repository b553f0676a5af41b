"""Reads the files that the measurements run on."""

from pathlib import Path

from berth.errors import BerthError
from berth.files.columns import QUESTIONS, SINGLES, Columns
from berth.files.reading import DataFile, read_rows
from berth.files.rows import Cells


def read_records(path: Path) -> list[Cells]:
    try:
        rows = list(read_rows(DataFile(path), Columns([*SINGLES, *QUESTIONS])))
    except (OSError, BerthError) as error:
        raise SystemExit(error) from error
    if bad := next((row for row in rows if row.fault), None):
        raise SystemExit(f"{path}, {bad.place}: {bad.fault}")
    return [row.cells | row.values for row in rows]
