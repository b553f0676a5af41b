"""Names, versions and where their files lie."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from berth.errors import BerthError, clip

CONFIG_FILE = "config.pbtxt"
GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"
DESCRIPTION_FILE = "encoder.json"
PLAN_FILE = "model.plan"
TOKENIZER_FILE = "tokenizer.json"
MANIFEST_FILE = "manifest.json"
LEDGER_FILE = ".versions.json"
RELEASE_FILE = "release.json"

MAX_VERSION = 10**18 - 1  # Triton holds a version in an int64.

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_VERSION = re.compile(r"[1-9][0-9]{0,17}")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise BerthError(
            f"{clip(name)!r} is not a model name: use up to 128 ASCII letters, digits, dots, "
            "dashes and underscores, starting with a letter or a digit."
        )
    return name


@dataclass(frozen=True)
class Reference:
    """`NAME` or `NAME@VERSION`."""

    name: str
    version: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        name, at, version = text.partition("@")
        if at and not _VERSION.fullmatch(version):
            raise BerthError(f"{clip(text)!r}: the version after @ must be a number from 1.")
        return cls(check_name(name), int(version) if at else None)

    def __str__(self) -> str:
        return self.name if self.version is None else f"{self.name}@{self.version}"


@dataclass(frozen=True)
class Repository:
    root: Path

    def names(self) -> list[str]:
        """The names of the models that have a version, or whose folder cannot be read."""
        return sorted(
            path.name
            for path in _folders(self.root)
            if _NAME.fullmatch(path.name) and (not _readable(path) or self.versions(path.name))
        )

    def versions(self, name: str) -> list[int]:
        """A model's version numbers, oldest first."""
        names = (path.name for path in _folders(self.model_folder(name)))
        return sorted(int(name) for name in names if _VERSION.fullmatch(name))

    def check_holds(self, reference: Reference) -> None:
        name = reference.name
        if not (versions := self.versions(name)):
            known = ", ".join(self.names()) or "none"
            raise BerthError(f"there is no model {name} in {self.root}. Models: {known}.")
        if reference.version not in (None, *versions):
            known = ", ".join(map(str, versions))
            raise BerthError(f"{name} has no version {reference.version}. Versions: {known}.")

    def is_absent(self) -> bool:
        """Whether the repository looks unmounted, or not yet filled: no ledger and no model.

        A repository that `berth remove` emptied still has its ledger.
        """
        return LEDGER_FILE not in os.listdir(self.root) and not self.names()

    def file_states(self, name: str, version: int) -> dict[str, object]:
        """A fingerprint that changes whenever one of the version's files does."""
        paths = self.version_folder(name, version).iterdir()
        return {path.name: file_state(path) for path in paths}

    def model_folder(self, name: str) -> Path:
        return self.root / check_name(name)

    def version_folder(self, name: str, version: int) -> Path:
        return self.model_folder(name) / str(version)


def file_state(path: Path) -> tuple[int, ...] | None:
    """A fingerprint that changes whenever the file does. None if the file cannot be found."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_ctime_ns


def _readable(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _folders(parent: Path) -> list[Path]:
    try:
        return [path for path in parent.iterdir() if path.is_dir()]
    except FileNotFoundError:
        return []
