"""A data file's bytes, as text."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from berth.errors import BerthError

# A whole JSON file may be one line.
_LONGEST_PIECE = 2**16
_BYTES_SHOWN = 20
_FIX = (
    "Save it as UTF-8, or give predict, evaluate or train its --encoding, "
    "such as cp1252, utf-16 or utf-16-le."
)


def read_pieces(path: Path | None, encoding: str) -> Iterator[str]:
    """The lines of a file or of standard input, with their ends. A long one comes in parts."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    name, line = "UTF-8" if codec == "utf-8-sig" else encoding, 1
    with open(path or 0, encoding=codec, newline="", closefd=bool(path)) as stream:
        try:
            while piece := stream.readline(_LONGEST_PIECE):
                # UTF-16 with no byte-order mark may be valid UTF-8, with a NUL by each newline.
                if (line == 1 and "\0" in piece) or (line == 2 and piece[0] == "\0"):
                    raise BerthError(f"not {name} text: line {line} has a NUL byte. {_FIX}")
                line += _ends_line(piece)
                yield piece
        except UnicodeError as error:
            raise BerthError(f"not {name}{_place(error, line)}. {_FIX}") from error


def whole_lines(pieces: Iterator[str]) -> Iterator[str]:
    """Each line whole, without the byte-order marks that `cat` leaves between files."""
    parts: list[str] = []
    for piece in pieces:
        parts.append(piece)
        if _ends_line(piece):
            yield "".join(parts).removeprefix("\ufeff")
            parts.clear()
    if parts:
        yield "".join(parts).removeprefix("\ufeff")


def _ends_line(piece: str) -> bool:
    return piece.endswith(("\n", "\r"))


def _place(error: UnicodeError, line: int) -> str:
    """Say where decoding failed. The decoder reads ahead, so its buffered lines count too."""
    if not isinstance(error, UnicodeDecodeError):
        return ""
    *earlier, bad = error.object[: error.end].splitlines() or [b""]
    return f" on line {line + len(earlier)}, at {repr(bad[-_BYTES_SHOWN:])[1:]}"
