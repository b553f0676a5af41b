"""What a pickled `Model` holds in place of its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.library.environment import settings_with
from berth.library.finding import ResolvedModel, find_model
from berth.library.resuming import describe_model
from berth.library.runner import Runner
from berth.repository.layout import Reference, Repository


@dataclass(frozen=True)
class Origin:
    root: Path
    reference: Reference
    source: str | None
    """For a cached export, which another machine can make again."""
    identity: dict[str, Any]
    """The checksums, and all else that decides an answer."""
    arguments: dict[str, Any]
    """As `load` was given them. Other settings are those of the process that reopens it."""

    @classmethod
    def of(cls, found: ResolvedModel, runner: Runner, arguments: dict[str, Any]) -> Self:
        manifest, source = runner.model.manifest, found.source
        if source and (folder := Path(source).expanduser()).is_dir():
            source = str(folder.absolute())
        elif source and not manifest.source.revision.startswith("sha256:"):  # As an adapter's is.
            source = f"{source.partition('@')[0]}@{manifest.source.revision}"
        root = found.repository.root.absolute()
        return cls(root, runner.model.reference, source, describe_model(manifest), arguments)

    def reopen(self) -> Runner:
        try:
            settings = settings_with(**self.arguments)
            try:
                return self._open(str(self.reference), settings)
            except BerthError:
                if not self.source:
                    raise
                return self._open(self.source, settings)
        except BerthError as error:
            where = self.source or self.root
            raise BerthError(
                f"cannot reopen the pickled {self.reference}, which needs {where} to be as it "
                f"was, on this machine too: {error}"
            ) from error

    def _open(self, wanted: str, settings: Settings) -> Runner:
        with find_model(Repository(self.root), wanted, settings) as found:
            runner = Runner(found.repository, found.reference, settings)
        if describe_model(runner.model.manifest) != self.identity:
            runner.close()
            raise BerthError("another model is there now.")
        return runner
