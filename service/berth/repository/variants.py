"""Splits a --recheck version into its fp32 and int8 models. A backend loads each on its own.

The fp32 variant has the usual file names, so a reader that knows nothing of this serves it alone.
"""

from dataclasses import dataclass
from pathlib import Path

from berth.repository.contents import Contents, read_verified
from berth.repository.layout import GRAPH_FILE, PLAN_FILE, TOKENIZER_FILE
from berth.repository.manifest import Manifest, Recheck

# Last in the name, so that no tool opens the int8 graph and gives it the fp32 weights.
_INT8 = ".int8"
_INT8_SETTINGS = {"precision", "recheck", "min_agreement", "validation_file"}


@dataclass(frozen=True)
class PrecisionVariant:
    """The fp32 or int8 model of a --recheck version, or any other version's only model."""

    manifest: Manifest
    suffix: str = ""
    """The suffix that its files have on disk, after the names in `manifest`."""

    def read(self, folder: Path) -> Contents:
        """The model's verified files, under their usual names."""
        checksums = self.manifest.checksums
        names = sorted({GRAPH_FILE, *checksums} - {TOKENIZER_FILE, PLAN_FILE})
        on_disk = {name + self.suffix: checksum for name, checksum in checksums.items()}
        stored = self.manifest.model_copy(update={"checksums": on_disk})
        contents = read_verified(folder, stored, [name + self.suffix for name in names])
        return dict(zip(names, contents.values(), strict=True))


def fp32_variant(manifest: Manifest) -> PrecisionVariant:
    checksums = {n: value for n, value in manifest.checksums.items() if not n.endswith(_INT8)}
    settings = {n: value for n, value in manifest.settings.items() if n not in _INT8_SETTINGS}
    own = {"checksums": checksums, "settings": settings, "recheck": None}
    return PrecisionVariant(manifest.model_copy(update=own))


def int8_variant(manifest: Manifest, recheck: Recheck) -> PrecisionVariant:
    checksums = {
        name.removesuffix(_INT8): checksum
        for name, checksum in manifest.checksums.items()
        if name.endswith(_INT8) or name == TOKENIZER_FILE
    }
    own = {"checksums": checksums, "probes": recheck.probes, "checks": recheck.checks}
    return PrecisionVariant(
        manifest.model_copy(update=own | {"precision": "int8", "recheck": None}), _INT8
    )


def move_int8_files(source: Path, folder: Path) -> None:
    """Move an int8 version's files into the fp32 version's folder. They share its tokenizer."""
    for path in list(source.iterdir()):
        if path.name != TOKENIZER_FILE:
            path.rename(folder / (path.name + _INT8))
