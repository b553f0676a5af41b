"""Which versions are served, and which of them a request means."""

import logging
from collections.abc import Callable, Sequence

from berth.engine.model import Model
from berth.errors import (
    InvalidRequestError,
    ModelNotFoundError,
    NotReadyError,
    WrongTaskError,
    clip,
    first_line,
)
from berth.repository.layout import Reference, Repository

logger = logging.getLogger(__name__)


class Catalog:
    """Serves the newest healthy version of every model, or only what is `wanted`."""

    def __init__(
        self,
        repository: Repository,
        load: Callable[[str, int], Model],
        wanted: Sequence[Reference] = (),
    ) -> None:
        self._repository = repository
        self._load = load
        self._wanted = wanted
        self.models: list[Model] = []
        """By name, and then oldest first."""
        self.failures: dict[Reference, str] = {}

    def load(self) -> None:
        loaded: dict[Reference, Model] = {}
        for wanted in self._wanted or map(Reference, self._repository.names()):
            present = self._repository.versions(wanted.name)
            versions = [version for version in present if wanted.version in (None, version)]
            if not versions:
                self._record_failure(wanted, "it is not in the repository")
            for version in reversed(versions):
                reference = Reference(wanted.name, version)
                if model := loaded.get(reference) or self._try_loading(wanted.name, version):
                    loaded[reference] = model
                    break
        self.models = sorted(loaded.values(), key=lambda model: (model.name, model.version))

    def check_ready(self) -> None:
        if missing := [str(wanted) for wanted in self._wanted if not self._matching(str(wanted))]:
            raise NotReadyError(f"not loaded: {', '.join(missing)}. /v1/models says why.")
        if not self.models:
            raise NotReadyError("no model is loaded. /v1/models says why.")

    def find(self, wanted: str) -> Model:
        """By name, `NAME@VERSION` or source id."""
        models = self._matching(wanted) or [
            model for model in self.models if model.manifest.source.id == wanted
        ]
        if models:
            return _only(models, f"{clip(wanted)} is the source of")
        for reference, cause in self.failures.items():
            if wanted in (reference.name, str(reference)):
                raise NotReadyError(f"{reference} is not loaded: {cause}")
        known = ", ".join(str(model.reference) for model in self.models) or "none"
        raise ModelNotFoundError(f"there is no model {clip(wanted)!r}. Models: {known}.")

    def find_for(self, task: str, wanted: str | None) -> Model:
        if wanted is not None:
            model = self.find(wanted)
            if model.manifest.task != task:
                raise WrongTaskError(
                    f"model: {model.name} is a {model.manifest.task} model, not {task}. "
                    f"Use /v1/{model.task.route}."
                )
            return model
        if fitting := [model for model in self.models if model.manifest.task == task]:
            return _only(fitting, "this request fits")
        self.check_ready()
        known = ", ".join(f"{model.name} ({model.manifest.task})" for model in self.models)
        raise ModelNotFoundError(f"no {task} model is loaded. Models: {known}.")

    def _matching(self, wanted: str) -> list[Model]:
        return [model for model in self.models if wanted in (model.name, str(model.reference))]

    def _try_loading(self, name: str, version: int) -> Model | None:
        try:
            model = self._load(name, version)
        except Exception as error:  # One broken model must not stop the others.
            self._record_failure(Reference(name, version), first_line(error))
            return None
        logger.info("Loaded %s (%s)", model.reference, model.manifest.task)
        return model

    def _record_failure(self, reference: Reference, cause: str) -> None:
        logger.error("Cannot serve %s: %s", reference, cause)
        self.failures[reference] = cause


def _only(models: list[Model], context: str) -> Model:
    """The newest version, provided that all are versions of one name."""
    if models[0].name != models[-1].name:
        names = ", ".join(dict.fromkeys(model.name for model in models))
        raise InvalidRequestError(f"model: {context} several models. Name one of: {names}.")
    return models[-1]
