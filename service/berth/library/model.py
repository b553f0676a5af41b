"""`berth.load` and what it gives."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack, overload

from berth.errors import BerthError, InvalidRequestError, WrongTaskError, moved
from berth.library.environment import repository_at, settings_with
from berth.library.finding import find_model
from berth.library.runner import Runner
from berth.tasks.classification import Classified
from berth.tasks.embedding import Embedded
from berth.tasks.entities import Found
from berth.tasks.fill_mask import Filled
from berth.tasks.question_answering import Answered
from berth.tasks.regression import Scored

ResultT = TypeVar("ResultT")

Input = str | Mapping[str, str]
PathLike = str | os.PathLike[str]


class Model(Generic[ResultT]):
    """A loaded model, as `berth.load` gives it. Threads may share it."""

    def __init__(self, runner: Runner) -> None:
        self._runner: Runner | None = runner
        self.name: str = runner.model.name
        self.version: int = runner.model.version
        self.task: str = runner.model.manifest.task
        self.labels: list[str] = list(runner.model.manifest.labels)
        self._stop = weakref.finalize(self, runner.stop)

    def predict(self, inputs: Input | Iterable[Input], **options: Any) -> list[ResultT]:
        """The `results` that the server gives for these inputs and options: one per input."""
        if (runner := self._runner) is None:
            raise BerthError("the model is closed.")
        if hasattr(inputs, "columns"):  # Iterating over a data frame gives its column names.
            raise InvalidRequestError(
                "give one column of a table, or a list of dicts", field="inputs"
            )
        one = isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)
        items: Any = [inputs] if one else inputs
        jobs = enumerate([dict(item) if isinstance(item, Mapping) else item] for item in items)
        results = []
        for index, outcome in runner.run(jobs, options):
            if isinstance(outcome, BerthError):
                raise moved(outcome, "inputs", index)
            results += outcome
        return results

    def close(self) -> None:
        """Free the model's memory and threads. Dropping the last reference does the same."""
        runner, self._runner = self._runner, None
        self._stop()
        if runner:
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<berth.Model {self.name}@{self.version} ({self.task})>"


class _Where(TypedDict, total=False):
    repo: PathLike | None
    backend: str | None
    device: str | None
    threads: int | None
    triton_url: str | None


@overload
def load(
    model: PathLike, *, task: Literal["classification"], **where: Unpack[_Where]
) -> Model[Classified]: ...
@overload
def load(
    model: PathLike, *, task: Literal["regression"], **where: Unpack[_Where]
) -> Model[Scored]: ...
@overload
def load(
    model: PathLike, *, task: Literal["question_answering"], **where: Unpack[_Where]
) -> Model[Answered]: ...
@overload
def load(
    model: PathLike, *, task: Literal["fill_mask"], **where: Unpack[_Where]
) -> Model[Filled]: ...
@overload
def load(
    model: PathLike, *, task: Literal["token_classification"], **where: Unpack[_Where]
) -> Model[Found]: ...
@overload
def load(
    model: PathLike, *, task: Literal["embedding"], **where: Unpack[_Where]
) -> Model[Embedded]: ...
@overload
def load(model: PathLike, *, task: str | None = None, **where: Unpack[_Where]) -> Model[Any]: ...
def load(
    model: PathLike,
    *,
    task: str | None = None,
    repo: PathLike | None = None,
    backend: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    triton_url: str | None = None,
) -> Model[Any]:
    """Load `NAME` or `NAME@VERSION` from `repo`, or a hub id or folder, exported to a cache.

    Arguments that are left out come from the `BERTH_*` variables, as for `berth predict`.
    `task` refuses a model of any other task, and tells a type checker what the results are.
    """
    if threads is not None and threads < 1:
        raise BerthError("threads must be at least 1.")
    settings = settings_with(backend=backend, device=device, threads=threads, triton_url=triton_url)
    # A path is a folder, even where a model has the same name.
    wanted = model if isinstance(model, str) else os.path.join(".", Path(model).expanduser())
    with find_model(repository_at(repo), wanted, settings) as found:
        loaded: Model[Any] = Model(Runner(found.repository, found.reference, settings))
    if task not in (None, loaded.task):
        loaded.close()
        raise WrongTaskError(f"{loaded.name} is a {loaded.task} model, not {task}.")
    return loaded
