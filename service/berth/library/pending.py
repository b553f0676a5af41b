"""A model that is found and not yet loaded, so that a command can refuse its mistakes first."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.library.finding import ResolvedModel, find_model
from berth.library.options import check_for_any_model, checked_task
from berth.library.runner import Options, Runner
from berth.repository.layout import Repository
from berth.repository.manifest import Manifest
from berth.tasks import AnyTask


@dataclass(frozen=True)
class Pending:
    found: ResolvedModel
    settings: Settings
    manifest: Manifest
    task: type[AnyTask]

    @contextmanager
    def running(self) -> Iterator[Runner]:
        """As in a server, it falls back to an earlier version if the newest cannot load."""
        with closing(Runner(self.found.repository, self.found.reference, self.settings)) as runner:
            loaded, expected = runner.model.manifest, self.manifest
            if (loaded.labels, loaded.multi_label) != (expected.labels, expected.multi_label):
                raise BerthError(
                    f"{runner.model.reference} has other labels than the newest version. "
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
        yield Pending(found, settings, manifest, task)
