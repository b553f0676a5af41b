"""A model that is found but not yet loaded, so that a command can check its options first."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from berth.engine.model import load_tensorizer
from berth.engine.settings import Settings
from berth.errors import BerthError, InvalidRequestError
from berth.library.finding import ResolvedModel, find_model
from berth.library.runner import Options, Runner, supported_task
from berth.repository.labels import labels_of_versions
from berth.repository.layout import Repository
from berth.repository.manifest import Manifest
from berth.tasks import TASKS, AnyTask
from berth.tasks.limits import NO_LIMITS
from berth.tasks.trial import check_for_any_model, try_options

_REVISION_SHOWN = 12


@dataclass(frozen=True)
class Pending:
    found: ResolvedModel
    settings: Settings
    folder: Path
    manifest: Manifest
    task: type[AnyTask]

    @property
    def version(self) -> str:
        """`NAME@VERSION`. A source outside the repository has its commit or digest as VERSION."""
        if self.found.source is None:
            return str(self.found.reference)
        revision = self.manifest.source.revision.rpartition(":")[2][:_REVISION_SHOWN]
        return f"{self.manifest.source.id}@{revision}"

    def check(self, options: Options) -> None:
        """Refuse options that this version cannot honour."""
        task, name = self.task, self.found.reference.name
        if foreign := sorted(options.keys() - task.options().keys()):
            reason = f"does not apply to {task.name}."
            raise InvalidRequestError(reason, field=foreign[0], joiner=" ")
        if options:
            bound = task(self.manifest, load_tensorizer(self.folder, self.manifest))
            try_options(bound, options, NO_LIMITS, labels_of_versions(self.found.repository, name))

    def running(self) -> closing[Runner]:
        return closing(Runner(self.found.repository, self.found.reference, self.settings))


@contextmanager
def pending_model(
    repository: Repository, wanted: str, settings: Settings, options: Options
) -> Iterator[Pending]:
    check_for_any_model(options)
    with find_model(repository, wanted, settings) as found:
        folder, manifest = found.preview()
        if manifest.task not in TASKS:
            raise BerthError(f"this Berth does not know the task {manifest.task}. Upgrade it.")
        task = supported_task(found.reference.name, manifest, options)
        (pending := Pending(found, settings, folder, manifest, task)).check(options)
        yield pending
