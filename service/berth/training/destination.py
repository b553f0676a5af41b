"""Where a run's model is published, and whether it can be."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from berth.errors import BerthError
from berth.exporter.defaults import Changes, carried_from
from berth.library.exporting import export
from berth.repository.layout import Reference, Repository, check_name
from berth.repository.manifest import Manifest
from berth.repository.publishing import check_publishable, check_writable

if TYPE_CHECKING:
    from berth.exporter.converters.base import ModelInfo


@dataclass(frozen=True)
class Destination:
    repository: Repository
    name: str
    stage: bool
    changes: Changes

    def check(self, output: Path) -> None:
        """Runs the checks that need no model."""
        model = self.repository.model_folder(check_name(self.name))
        if output.resolve().is_relative_to(model.resolve()):
            raise BerthError(f"{model} is for the published versions. Give another --output.")
        check_writable(self.repository, self.name)

    def check_model(self, draft: Manifest, info: "ModelInfo") -> None:
        """Run those of export's checks that do not depend on the weights."""
        from berth.exporter.checks.tokenizer import add_tokenizer

        draft.staged = self.stage
        check_publishable(self.repository, Reference(self.name), draft)
        with TemporaryDirectory(prefix="berth-") as scratch:
            task = add_tokenizer(Path(scratch), draft, info)
        self.changes.checked(draft, carried_from(self.repository, self.name), task.tensorizer)

    def publish(self, output: Path, *, if_changed: bool) -> str:
        root = self.repository.root
        try:
            return export(
                output,
                repo=root,
                name=self.name,
                stage=self.stage,
                if_changed=if_changed,
                defaults=self.changes.defaults,
                prompts=self.changes.prompts,
            )
        except (BerthError, OSError) as error:
            raise BerthError(f"the model is in {output}, but its export failed: {error}") from error
