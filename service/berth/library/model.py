"""`berth.load`, and the `Model` that it returns."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack, overload

from berth.errors import BerthError, InvalidRequestError, WrongTaskError, moved
from berth.library.arrow import arrow_items, is_arrow
from berth.library.environment import repository_at, settings_with
from berth.library.finding import find_model
from berth.library.origin import Origin
from berth.library.runner import Runner
from berth.tasks import without_off_switch
from berth.tasks.decisions import Classified
from berth.tasks.embedding import Embedded
from berth.tasks.entities import Found
from berth.tasks.fill_mask import Filled
from berth.tasks.multi_vector import MultiVectorEmbedded
from berth.tasks.question_answering import Answered
from berth.tasks.regression import Scored
from berth.tasks.sparse import SparseEmbedded

ResultT = TypeVar("ResultT")

Input = str | Mapping[str, str]
PathLike = str | os.PathLike[str]


class Model(Generic[ResultT]):
    """A loaded model, as `berth.load` gives it. Threads may share it, and it can be pickled."""

    _runner: Runner | None
    _opening: threading.Lock
    _stop: Callable[[], object]

    def __init__(self, runner: Runner, origin: Origin) -> None:
        self.name: str = runner.model.name
        self.version: int = runner.model.version
        self.task: str = runner.model.manifest.task
        self.labels: list[str] = list(runner.model.manifest.labels)
        self._origin = origin
        self._start_unopened()
        self._hold(runner)

    def predict(self, inputs: Input | Iterable[Input], **options: Any) -> list[ResultT]:
        """The `results` that the server gives for these inputs and options: one per input.

        `inputs` may also be an Arrow array, or a table whose columns are an input's fields.
        """
        runner = self._open()
        given: Any = arrow_items(inputs) if is_arrow(inputs) else inputs
        if hasattr(given, "columns"):  # Iterating over a data frame gives its column names.
            raise InvalidRequestError(
                "give one column of a table, or a list of dicts", field="inputs"
            )
        one = isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable)
        items = [given] if one else given
        jobs = enumerate([dict(item) if isinstance(item, Mapping) else item] for item in items)
        results = []
        for index, outcome in runner.run(jobs, without_off_switch(options)):
            if isinstance(outcome, BerthError):
                raise moved(outcome, "inputs", index)
            results += outcome
        return results

    def close(self) -> None:
        """Free the model's memory and threads. Dropping the last reference does the same."""
        with self._opening:
            runner, self._runner, self._is_closed = self._runner, None, True
        if runner:
            self._stop()
            runner.close()

    def __getstate__(self) -> dict[str, Any]:
        self._check_not_closed()
        return {name: vars(self)[name] for name in ("name", "version", "task", "labels", "_origin")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Defers loading to first use: an error here would kill a worker, and hang its pool."""
        vars(self).update(state)
        self._start_unopened()

    def _start_unopened(self) -> None:
        self._runner, self._opening, self._is_closed = None, threading.Lock(), False

    def _open(self) -> Runner:
        if runner := self._runner:  # Skip the lock, which a fork may have left held.
            return runner
        with self._opening:
            self._check_not_closed()
            return self._runner or self._hold(self._origin.reopen())

    def _hold(self, runner: Runner) -> Runner:
        self._runner, self._stop = runner, weakref.finalize(self, runner.stop)
        return runner

    def _check_not_closed(self) -> None:
        if self._is_closed:
            raise BerthError("the model is closed.")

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
def load(
    model: PathLike, *, task: Literal["sparse_embedding"], **where: Unpack[_Where]
) -> Model[SparseEmbedded]: ...
@overload
def load(
    model: PathLike, *, task: Literal["multi_vector_embedding"], **where: Unpack[_Where]
) -> Model[MultiVectorEmbedded]: ...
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
    With `task`, a model of any other task is refused, and type checkers know the results' type.
    """
    if threads is not None and threads < 1:
        raise BerthError("threads must be at least 1.")
    arguments = {"backend": backend, "device": device, "threads": threads, "triton_url": triton_url}
    settings = settings_with(**arguments)
    # A path is a folder, even where a model has the same name.
    wanted = model if isinstance(model, str) else os.path.join(".", Path(model).expanduser())
    with find_model(repository_at(repo), wanted, settings) as found:
        runner = Runner(found.repository, found.reference, settings)
    loaded: Model[Any] = Model(runner, Origin.of(found, runner, arguments))
    if task not in (None, loaded.task):
        loaded.close()
        raise WrongTaskError(f"{loaded.name} is a {loaded.task} model, not {task}.")
    return loaded
