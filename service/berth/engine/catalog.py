"""Which versions are served, and which of them a request means."""

from collections.abc import Callable, Iterable, Sequence

from berth.engine.model import LoadedModel
from berth.errors import (
    InvalidRequestError,
    ModelNotFoundError,
    NotReadyError,
    WrongTaskError,
    clip,
)
from berth.repository.layout import Reference
from berth.tasks import AnyTask

_State = tuple[list[LoadedModel], dict[Reference, str]]


class Catalog:
    """Read by the event loop and replaced by the loader, so no part is changed in place."""

    def __init__(self, wanted: Sequence[Reference]) -> None:
        self._wanted = wanted
        self._states: tuple[_State, _State, Callable[[], bool]] = (
            ([], {}),
            ([], {}),
            lambda: False,
        )

    @property
    def models(self) -> list[LoadedModel]:
        """By name, and then oldest first."""
        return self._state[0]

    @property
    def failures(self) -> dict[Reference, str]:
        return self._state[1]

    @property
    def _state(self) -> _State:
        old, new, is_due = self._states
        return new if is_due() else old

    def stage(
        self,
        models: Iterable[LoadedModel],
        failures: dict[Reference, str],
        is_due: Callable[[], bool],
    ) -> None:
        """They serve from the instant that `is_due` turns true."""
        ordered = sorted(models, key=lambda model: (model.name, model.version))
        self._states = self._state, (ordered, failures), is_due

    def drop_replaced(self) -> None:
        state = self._state
        self._states = state, state, lambda: True

    def check_ready(self) -> None:
        if missing := [str(wanted) for wanted in self._wanted if not self.matching(str(wanted))]:
            raise NotReadyError(f"not loaded: {', '.join(missing)}. /v1/models says why.")
        if not (models := self.models):
            raise NotReadyError("no model is loaded. /v1/models says why.")
        if self._wanted or not any(model.session.available for model in models):
            for model in models:
                model.check_available()

    def find(self, wanted: str) -> LoadedModel:
        """By name, `NAME@VERSION` or source id."""
        models = self.matching(wanted) or [
            model for model in self.models if model.manifest.source.id == wanted
        ]
        if models:
            return _only(models, f"{clip(wanted)} is the source of")
        for reference, cause in self.failures.items():
            if wanted in (reference.name, str(reference)):
                raise NotReadyError(f"{reference} is not loaded: {cause}")
        known = ", ".join(str(model.reference) for model in self.models) or "none"
        raise ModelNotFoundError(f"there is no model {clip(wanted)!r}. Models: {known}.")

    def find_for(self, task: type[AnyTask], wanted: str | None) -> LoadedModel:
        if wanted is not None:
            model = self.find(wanted)
            if reason := task.why_unsupported(model.manifest):
                raise WrongTaskError(
                    f"{model.name} {reason} Use /v1/{model.task.route}.", field="model"
                )
            return model
        if fitting := [model for model in self.models if not task.why_unsupported(model.manifest)]:
            return _only(fitting, "this request fits")
        self.check_ready()
        known = ", ".join(f"{model.name} ({model.manifest.task})" for model in self.models)
        raise ModelNotFoundError(f"no {task.name} model is loaded. Models: {known}.")

    def matching(self, wanted: str) -> list[LoadedModel]:
        return [model for model in self.models if wanted in (model.name, str(model.reference))]


def _only(models: list[LoadedModel], context: str) -> LoadedModel:
    """The newest version, provided that all are versions of one name."""
    if models[0].name != models[-1].name:
        names = ", ".join(dict.fromkeys(model.name for model in models))
        raise InvalidRequestError(f"{context} several models. Name one of: {names}.", field="model")
    return models[-1]
