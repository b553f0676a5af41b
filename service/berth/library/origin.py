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
    """The source of a cached export, from which another machine can export it again."""
    identity: dict[str, Any]
    """The checksums, and everything else that affects the model's answers."""
    arguments: dict[str, Any]
    """The arguments of `load`. Other settings come from the process that reopens the model."""

    @classmethod
    def of(cls, found: ResolvedModel, runner: Runner, arguments: dict[str, Any]) -> Self:
        manifest, source = runner.model.manifest, found.source
        if source and (folder := Path(source).expanduser()).is_dir():
            source = str(folder.absolute())
        # An adapter's revision is a digest, which the hub cannot resolve.
        elif source and not manifest.source.revision.startswith("sha256:"):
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
                f"cannot reopen the pickled {self.reference}, which needs {where} to be "
                f"unchanged and available on this machine: {error}"
            ) from error

    def _open(self, wanted: str, settings: Settings) -> Runner:
        with find_model(Repository(self.root), wanted, settings) as found:
            runner = Runner(found.repository, found.reference, settings)
        if describe_model(runner.model.manifest) != self.identity:
            runner.close()
            raise BerthError("another model is there now.")
        return runner
