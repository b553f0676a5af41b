"""Text from the small files that people edit by hand."""

from pathlib import Path

from berth.errors import BerthError


def read_text(path: Path) -> str:
    """Read a UTF-8 file, and drop the byte-order mark that Windows editors add."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BerthError(f"{path} is not UTF-8. Save it as UTF-8.") from error
