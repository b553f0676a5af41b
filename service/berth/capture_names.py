"""The names of the files that `berth serve --capture` writes. They sort by time, in UTC."""

import re
from datetime import datetime
from pathlib import Path

_NAME = re.compile(r"capture-\d{8}T\d{6}\.\d{6}Z\.jsonl")


def name_at(time: datetime) -> str:
    return f"capture-{time:%Y%m%dT%H%M%S.%f}Z.jsonl"


def is_capture_file(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def capture_files(folder: Path, depth: int) -> list[Path]:
    """The capture files that lie `depth` folders down, by folder and then oldest first."""
    return sorted(filter(is_capture_file, folder.glob("*/" * depth + "capture-*.jsonl")))


def files_of_day(folder: Path, day: datetime) -> list[Path]:
    """The capture files in `folder` that were started on `day`."""
    return list(filter(is_capture_file, folder.glob(f"capture-{day:%Y%m%d}T*.jsonl")))
