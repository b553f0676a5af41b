"""A model that is found and not yet loaded, so that a command can refuse its mistakes first."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.library.finding import ResolvedModel, find_model
from berth.library.options import check_for_any_model, checked_task
from berth.library.runner import Options, Runner
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import Manifest
from berth.repository.releases import read_release
from berth.tasks import AnyTask


@dataclass(frozen=True)
class Pending:
    found: ResolvedModel
    settings: Settings
    folder: Path
    manifest: Manifest
    task: type[AnyTask]

    def check(self, options: Options) -> None:
        """For options that could be settled only once the model was found."""
        checked_task(self.found.reference.name, self.folder, self.manifest, options)

    @contextmanager
    def running(self, *, exactly: bool = False) -> Iterator[Runner]:
        """As in a server, it falls back to an earlier version if the live one cannot load.

        With `exactly` it fails instead: a gate must not pass a broken version by its forerunner.
        """
        reference = self.found.reference
        if exactly and reference.version is None:
            candidates = read_release(self.found.repository, reference.name).candidates
            reference = Reference(reference.name, next(iter(candidates), None))
        with closing(Runner(self.found.repository, reference, self.settings)) as runner:
            loaded, expected = runner.model.manifest, self.manifest
            if (loaded.labels, loaded.multi_label) != (expected.labels, expected.multi_label):
                raise BerthError(
                    f"{runner.model.reference} has other labels than the live version. "
                    "To use it, give its number."
                )
            yield runner


@contextmanager
def pending_model(
    repository: Repository, wanted: str, settings: Settings, options: Options
) -> Iterator[Pending]:
    check_for_any_model(options)
    with find_model(repository, wanted, settings) as found:
        folder, manifest = found.preview()
        task = checked_task(found.reference.name, folder, manifest, options)
        yield Pending(found, settings, folder, manifest, task)
