"""The data files among some files and folders, and the name of each one's output."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from berth.errors import BerthError
from berth.files.reading import CONLL_EXTENSIONS, EXTENSIONS, NOT_READ

logger = logging.getLogger(__name__)

# A workbook or an archive is data too, so it fails by name, and is not passed over.
_DATA = {*EXTENSIONS, *CONLL_EXTENSIONS, *NOT_READ, ".txt"}
# Spark's _SUCCESS and _temporary, and Office's lock files.
_SKIPPED_STARTS = ("_", "~$")
# Unfinished downloads and copies, and editors' backups.
_SKIPPED_ENDS = (".partial", ".part", ".tmp", ".crdownload", ".download", ".bak", "~")
_MOST_SHOWN = 5


@dataclass(frozen=True)
class Input:
    path: Path
    output_name: Path
    """Relative to the output folder."""


def find_inputs(
    paths: Sequence[Path], output: Path, *, any_extension: bool, is_output: Callable[[Path], bool]
) -> list[Input]:
    """Each file of `paths`, and the data files at any depth in each folder.

    `is_output` tells a folder of earlier outputs, which is left out like `output` itself.
    """
    found: list[Input] = []
    skipped: list[Path] = []
    for path in paths:
        if path.is_file():
            found.append(Input(path, _output_name(Path(path.name))))
        elif not path.is_dir():
            cause = "is not a plain file or a folder" if path.exists() else "does not exist"
            raise BerthError(f"{path} {cause}.")
        elif path.resolve() != output.resolve():  # `data/*` names data/scored on a second run.
            for entry, is_data in _walk(path, output.resolve(), any_extension, is_output):
                if is_data:
                    found.append(Input(entry, _output_name(entry.relative_to(path))))
                else:
                    skipped.append(entry)
        elif len(paths) == 1 or (any(path.iterdir()) and not is_output(path)):
            raise BerthError(f"--output is the input folder. Give another, such as {path}/scored.")
    if skipped:
        logger.warning("Skipping these, which do not look like inputs: %s.", some_of(skipped))
    if not found:
        hint = " --format reads files of any extension." if skipped and not any_extension else ""
        raise BerthError(f"there is no data file in {some_of(paths)}.{hint}")
    return _without_clashes(found, output)


def some_of(paths: Sequence[Path]) -> str:
    """The first few, quoted so that a name cannot pass for a line of the log."""
    more = f" and {len(paths) - _MOST_SHOWN} more" if len(paths) > _MOST_SHOWN else ""
    return ", ".join(repr(str(path)) for path in paths[:_MOST_SHOWN]) + more


def _walk(
    folder: Path, output: Path, any_extension: bool, is_output: Callable[[Path], bool]
) -> Iterator[tuple[Path, bool]]:
    """Each entry that is not hidden, and whether it is a data file."""
    for entry in sorted(folder.iterdir()):
        name = entry.name.lower()
        if name.startswith(".") or (entry.is_dir() and entry.resolve() == output):
            continue
        if name.startswith(_SKIPPED_STARTS) or name.endswith(_SKIPPED_ENDS):
            yield entry, False
        elif not entry.is_dir():
            yield entry, any_extension or entry.suffix.lower() in _DATA
        elif is_output(entry) or entry.is_symlink():  # A link may lead in a circle.
            yield entry, False
        else:
            yield from _walk(entry, output, any_extension, is_output)


def _output_name(name: Path) -> Path:
    """A format that Berth only reads, such as plain lines, is answered in JSON Lines."""
    return name if name.suffix.lower() in EXTENSIONS else name.with_name(f"{name.name}.jsonl")


def _without_clashes(inputs: list[Input], output: Path) -> list[Input]:
    """Drops a file that is given twice. Refuses two with one output, and an output that is read."""
    by_name: dict[str, Input] = {}
    places = {os.path.realpath(each.path) for each in inputs}
    for each in inputs:
        target = output / each.output_name
        if os.path.realpath(target) in places:
            raise BerthError(f"{target} is an input, and an output too. Give another --output.")
        # Some file systems do not tell letter case apart.
        first = by_name.setdefault(str(each.output_name).casefold(), each)
        if os.path.realpath(first.path) != os.path.realpath(each.path):
            raise BerthError(
                f"{first.path} and {each.path} would both be written to {target}. "
                "Rename one, or give a folder that holds both, whose subfolders are kept."
            )
    return list(by_name.values())
