"""How much memory a version will take, judged before it is loaded."""

from pathlib import Path
from typing import NamedTuple

from berth.backends.base import Backend
from berth.repository.halves import Half, fp32_half, int8_half
from berth.repository.layout import PLAN_FILE, TOKENIZER_FILE
from berth.repository.manifest import Manifest

# A parsed tokenizer, over its file.
_TOKENIZER_FACTOR = 16


class Footprint(NamedTuple):
    """In bytes."""

    loaded: int
    loading: int


def footprint(folder: Path, manifest: Manifest, backend: Backend) -> Footprint:
    halves = [Half(manifest)]
    if manifest.recheck:
        halves = [fp32_half(manifest), int8_half(manifest, manifest.recheck)]
    loaded = loading = float(_TOKENIZER_FACTOR * (folder / TOKENIZER_FILE).stat().st_size)
    for half in halves:  # In the order that they load.
        names = half.manifest.checksums.keys() - {TOKENIZER_FILE, PLAN_FILE}
        stored = sum((folder / f"{name}{half.suffix}").stat().st_size for name in names)
        held, peak = backend.memory_factors(half.manifest)
        loading = max(loading, loaded + peak * stored)
        loaded += held * stored
    return Footprint(int(loaded), int(loading))
