"""Finds the files of `--model-id`: in a folder, in the cache that TEI left, or on the hub."""

import glob
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir

from berth.disks import writing_to
from berth.errors import BerthError
from berth.exporter.sources import layout, locating
from berth.repository.manifest import Source, sha256

logger = logging.getLogger(__name__)

_SETTINGS = [layout.CONFIG, layout.MODULES, "*sentence_*.json", *layout.TOKENIZER_FILES]


@dataclass(frozen=True)
class ModelFiles:
    source: Source
    paths: dict[str, Path]
    """Where each file is, by its path in the model's folder."""


def find_files(
    model_id: str, revision: str | None, dense_path: str | None, hub_cache: Path, spare_cache: Path
) -> ModelFiles:
    """`spare_cache` takes the downloads if this user cannot write to `hub_cache`."""
    if (folder := Path(model_id)).is_dir():
        paths = _select(lambda patterns: _matching(folder, patterns), dense_path)
        content = locating.digest(f"{name} {sha256(paths[name])}" for name in sorted(paths))
        return ModelFiles(Source(id=model_id, revision=content), paths)
    if model_id.startswith((".", "/", "~")):
        raise BerthError(f"--model-id: there is no folder {model_id}.")
    snapshot = _Snapshot(model_id, revision or "main", hub_cache, spare_cache)
    paths = _select(snapshot.fetch, dense_path)
    return ModelFiles(Source(id=model_id, revision=snapshot.revision), paths)


def _select(
    fetch: Callable[[list[str]], dict[str, Path]], dense_path: str | None
) -> dict[str, Path]:
    """The settings, and the weights of the encoder and of each Dense module."""
    dense = ["[0-9]*_Dense*/", *([f"{glob.escape(dense_path)}/"] if dense_path else [])]
    paths = fetch([*_SETTINGS, *(f"{folder}{layout.CONFIG}" for folder in ("1_Pooling/", *dense))])
    modules = {name.removesuffix(layout.CONFIG) for name in paths if "/" in name} - {"1_Pooling/"}
    for folder in ("", *map(glob.escape, sorted(modules))):
        for names in (locating.SAFETENSORS, locating.PICKLES):
            if weights := fetch([folder + name for name in names]):
                paths |= weights
                break
    return paths


def _matching(folder: Path, patterns: list[str]) -> dict[str, Path]:
    found = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.absolute() for path in found}


class _Snapshot:
    """One commit of a hub model.

    As in TEI, a branch means the commit that the cache already holds. The hub's newest commit
    could give vectors that do not match the index that TEI built.
    """

    def __init__(self, hub_id: str, revision: str, cache: Path, spare_cache: Path) -> None:
        self._hub_id, self._cache = hub_id, cache
        name = "models--" + hub_id.replace("/", "--")
        self._homes = [cache / name]
        if not all(map(is_writable, (cache, cache / name, cache / ".locks"))):
            self._cache = spare_cache if is_writable(spare_cache) else Path(gettempdir(), "hub")
            self._homes.append(self._cache / name)
            logger.warning(
                "User %d cannot write to %s, so Berth only reads it, and saves downloads in %s. "
                "To keep them: chown -R %d the volume, or set fsGroup in Kubernetes.",
                *(os.getuid(), cache, self._cache, os.getuid()),
            )
        refs = (home / "refs" / revision for home in self._homes)
        self.revision = next((ref.read_text().strip() for ref in refs if ref.is_file()), revision)
        self._is_offline = False
        # It warns whenever there is nothing left to download.
        logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)

    def fetch(self, patterns: list[str]) -> dict[str, Path]:
        """The files that match, after downloading those that no cache has."""
        if not self._is_offline:
            present = list(map(glob.escape, self._cached(patterns)))
            try:
                with writing_to(self._cache, "give another --huggingface-hub-cache"):
                    folder = locating.download(
                        self._hub_id, self.revision, patterns, present, cache_dir=self._cache
                    )
                self.revision = folder.name
            except BerthError as error:
                if not self._cached([layout.SAFETENSORS + "*", layout.PICKLE + "*"]):
                    raise
                logger.warning("Using only the cached files: %s", error)
                self._is_offline = True
        return self._cached(patterns)

    def _cached(self, patterns: list[str]) -> dict[str, Path]:
        folders = (home / "snapshots" / self.revision for home in self._homes)
        return {name: path for own in folders for name, path in _matching(own, patterns).items()}


def is_writable(folder: Path) -> bool:
    """Whether this user can write to the folder, or make it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return os.access(nearest, os.W_OK)
