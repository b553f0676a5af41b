"""Which of a name's versions is live, and which is on trial as a canary or a shadow.

`NAME/release.json` holds the last decision. A version that is published after it goes live by
itself, unless it is staged.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from berth.errors import BerthError, invalid
from berth.repository.layout import MANIFEST_FILE, RELEASE_FILE, Repository, file_state
from berth.repository.manifest import read_manifest
from berth.repository.vector_spaces import why_other_space


class Decision(BaseModel):
    """The content of `release.json`. Like the manifest's, its format is permanent."""

    history: list[int]
    """The live version last, after those that a rollback goes back to."""
    known: list[int]
    """The versions that existed when the file was written."""
    trial: int | None = None
    share: float = Field(default=0, ge=0, lt=1)
    rolled_back: list[int] = []
    """The versions that a rollback took out, and that have not been promoted since."""


@dataclass(frozen=True)
class Release:
    """The state of a model's release: `release.json`, applied to the versions that exist now."""

    history: tuple[int, ...] = ()
    published: tuple[int, ...] = ()
    """The versions that went live by being published after the decision, oldest first."""
    trial: int | None = None
    share: float = 0.0
    """The share of requests that the trial answers: above 0 for a canary, and 0 for a shadow."""
    unreadable: tuple[int, ...] = ()
    """Newer versions whose manifests are damaged, or are still being copied."""
    rolled_back: frozenset[int] = frozenset()
    other_spaces: frozenset[int] = frozenset()
    """Earlier embedders that are no fallback, since their vectors differ from the live one's."""

    @property
    def candidates(self) -> list[int]:
        """The versions to try to load, best first. Unreadable ones are tried, to report them."""
        versions = [*self.history, *sorted([*self.published, *self.unreadable])][::-1]
        return [version for version in versions if version not in self.other_spaces]

    @property
    def lineage(self) -> list[int]:
        """The live version, and then those to fall back to."""
        return [*self.history, *self.published][::-1]

    @property
    def live(self) -> int | None:
        return next(iter(self.lineage), None)

    @property
    def replaced_by_promotion(self) -> int | None:
        """The version that the live one replaced, if the live one was promoted."""
        return self.history[-2] if len(self.history) > 1 and not self.published else None

    def describe_trial(self) -> str:
        return f"canary {self.share * 100:g}%" if self.share else "shadow"


def read_release(repository: Repository, name: str) -> Release:
    # Read the file before listing the versions, so that the list has every version that it names.
    decision = _read_decision(repository.model_folder(name) / RELEASE_FILE)
    versions = repository.versions(name)
    history = tuple(version for version in decision.history if version in versions)
    later = {
        version: is_staged(repository.version_folder(name, version))
        for version in versions
        if version not in decision.known and version > (history[-1] if history else 0)
    }
    published = tuple(version for version, staged in later.items() if staged is False)
    unreadable = tuple(version for version, staged in later.items() if staged is None)
    release = Release(
        history,
        published,
        unreadable=unreadable,
        rolled_back=frozenset(decision.rolled_back).intersection(versions),
        other_spaces=_other_spaces(repository, name, [*history, *published]),
    )
    if published or not history or decision.trial not in versions:
        return release
    return replace(release, trial=decision.trial, share=decision.share)


def _read_decision(path: Path) -> Decision:
    try:
        return Decision.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return Decision(history=[], known=[])
    except OSError as error:
        raise BerthError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise BerthError(
            f"{path} is damaged: {invalid(error)}. Restore it, or write it again with: "
            f"berth promote {path.parent.name}@VERSION"
        ) from error


def _other_spaces(repository: Repository, name: str, live_last: list[int]) -> frozenset[int]:
    folders = {version: repository.version_folder(name, version) for version in live_last}
    states = {v: (folder, file_state(folder / MANIFEST_FILE)) for v, folder in folders.items()}
    return frozenset(
        version
        for version in live_last[:-1]
        if _is_other_space(*states[live_last[-1]], *states[version])
    )


@lru_cache(maxsize=16_384)
def _is_other_space(live: Path, _live_state: object, other: Path, _other_state: object) -> bool:
    """Whether two versions' vectors differ. Cached, since a server asks on every poll."""
    try:
        return why_other_space(live, read_manifest(other)) is not None
    except BerthError:  # Trying to load it is how it gets reported.
        return False


def is_staged(folder: Path) -> bool | None:
    """Whether a version is staged. None if its manifest cannot be read."""
    return _is_staged(folder, file_state(folder / MANIFEST_FILE))


@lru_cache(maxsize=16_384)
def _is_staged(folder: Path, _state: object) -> bool | None:
    """Cached by the manifest's state, since a server asks for every version on every poll."""
    try:
        return read_manifest(folder).staged
    except BerthError:
        return None
