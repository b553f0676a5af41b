"""A synchronous interface to the engine, for one model."""

import asyncio
import atexit
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from berth.engine.engine import Engine
from berth.engine.settings import Settings
from berth.errors import BerthError, InvalidRequestError, WrongTaskError
from berth.repository.layout import Reference, Repository
from berth.repository.manifest import Manifest
from berth.tasks import AnyTask, task_for
from berth.tasks.limits import NO_LIMITS

KeyT = TypeVar("KeyT")

Options = Mapping[str, Any]
Outcome = list[Any] | BerthError
"""A result for each of a job's inputs, or the error that failed the job."""

_PART_JOBS = 256
_PART_CHARACTERS = 64_000
# One part is tokenized while another runs.
_PARTS_IN_FLIGHT = 2


class Runner:
    """Runs one model's engine on its own thread and event loop.

    The caller may therefore be inside another event loop.
    """

    def __init__(self, repository: Repository, reference: Reference, settings: Settings) -> None:
        settings = replace(
            settings,
            poll_interval=0,
            max_queue_wait=math.inf,
            request_timeout=math.inf,
            limits=NO_LIMITS,
        )
        self._engine = Engine(repository, settings, [reference], trials=False)
        try:
            self.model = self._engine.catalog.find(str(reference))
        except BerthError:
            self._engine.close()
            raise
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._work, name="berth-runner", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def stop(self) -> None:
        """Asks the engine to stop, without waiting. Safe in any thread, even the engine's."""
        with suppress(RuntimeError):  # Already closed.
            self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def run(
        self,
        jobs: Iterable[tuple[KeyT, list[Any]]],
        options: Options,
        next_may_wait: Callable[[], bool] = lambda: False,
    ) -> Iterator[tuple[KeyT, Outcome]]:
        """Each job's key and outcome, in order. Only a few hundred jobs are held at a time.

        A bad input fails its own job alone. Any other fault, such as a bad option, is raised.
        """
        if "model" in options:
            raise InvalidRequestError("unknown field", field="model")
        task = supported_task(self.model.name, self.model.manifest, options)
        running: deque[tuple[list[KeyT], Future[list[Outcome]]]] = deque()

        def finished(down_to: int) -> Iterator[tuple[KeyT, Outcome]]:
            while len(running) > down_to:
                keys, future = running[0]
                yield from zip(keys, future.result(), strict=True)
                running.popleft()

        try:
            for part, may_wait in _parts(jobs, next_may_wait):
                if self._stopping.is_set() or not self._thread.is_alive():
                    raise BerthError("the model is closed, or was loaded before a fork.")
                answering = self._answer(task, [inputs for _, inputs in part], options)
                future = asyncio.run_coroutine_threadsafe(answering, self._loop)
                running.append(([key for key, _ in part], future))
                yield from finished(0 if may_wait else _PARTS_IN_FLIGHT - 1)
            yield from finished(0)
        finally:
            for _, future in running:
                future.cancel()

    async def _answer(
        self, task: type[AnyTask], jobs: list[list[Any]], options: Options
    ) -> list[Outcome]:
        if not (inputs := [item for job in jobs for item in job]):
            return [[] for _ in jobs]
        try:
            reply = await self._engine.predict(
                task, {**options, "inputs": inputs}, model=self.model
            )
        except BerthError as error:
            if error.field != "inputs" or error.index is None:
                raise
            if len(jobs) == 1:
                return [error]
        else:
            results = map(self.model.bind(task).plain, reply["results"])
            return [list(islice(results, len(job))) for job in jobs]
        halves = jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]
        return [outcome for half in halves for outcome in await self._answer(task, half, options)]

    def _work(self) -> None:
        with closing(self._engine), asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())
        atexit.unregister(self.close)


def supported_task(name: str, manifest: Manifest, options: Options) -> type[AnyTask]:
    task = task_for(manifest, options)
    if reason := task.why_unsupported(manifest):
        raise WrongTaskError(f"{name} {reason}")
    return task


def _parts(
    jobs: Iterable[tuple[KeyT, list[Any]]], next_may_wait: Callable[[], bool]
) -> Iterator[tuple[list[tuple[KeyT, list[Any]]], bool]]:
    part, characters = [], 0
    for job in jobs:
        part.append(job)
        characters += sum(map(_characters, job[1]))
        may_wait = next_may_wait()
        if may_wait or len(part) == _PART_JOBS or characters >= _PART_CHARACTERS:
            yield part, may_wait
            part, characters = [], 0
    if part:
        yield part, False


def _characters(item: object) -> int:
    texts = item.values() if isinstance(item, dict) else [item]
    return sum(len(text) for text in texts if isinstance(text, str))
