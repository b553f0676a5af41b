"""The way of a request: validate, encode, schedule, decode."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field, ValidationError
from typing_extensions import TypedDict

from berth.engine.job import Job
from berth.engine.loader import Loader
from berth.engine.metrics import Metrics, Trace
from berth.engine.model import Model
from berth.engine.runtimes import start_runtime
from berth.engine.scheduler import Scheduler
from berth.engine.settings import Settings
from berth.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    NotReadyError,
    describe_invalid,
)
from berth.repository.layout import Reference, Repository
from berth.tasks import AnyTask
from berth.tasks.base import Allowance, Encoded, Request

# Below this, handing a request to a thread costs more than tokenizing it.
_INLINE_CHARACTERS = 1500
_PART_CHARACTERS = 32_000

ResultT = TypeVar("ResultT")


class Usage(TypedDict):
    tokens: Annotated[int, Field(description="Tokens that the model read, special ones included.")]


class Reply(TypedDict, Generic[ResultT]):
    model: str
    version: int
    results: Annotated[list[ResultT], Field(description="One per input, in order.")]
    usage: Usage


class Engine:
    def __init__(
        self, repository: Repository, settings: Settings, wanted: Sequence[Reference] = ()
    ) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self._runtime = start_runtime(settings)
        self._loader = Loader(repository, self._runtime, settings, wanted)
        self.catalog = self._loader.catalog
        self._encoders = ThreadPoolExecutor(settings.threads, "berth-encoder")
        self._scheduler = Scheduler(
            cores=settings.slots,
            wide_cores=settings.wide_threads,
            max_wait=settings.max_queue_wait,
            metrics=self.metrics,
        )

    def close(self) -> None:
        self._loader.close()
        self._scheduler.close()
        self._runtime.close()
        self._encoders.shutdown(cancel_futures=True)

    def check_alive(self) -> None:
        if self._scheduler.crashed:
            raise NotReadyError("a worker has died. Restart the server.")

    def check_ready(self) -> None:
        self.check_alive()
        self.catalog.check_ready()

    async def predict(
        self,
        task: type[AnyTask],
        payload: object,
        trace: Trace | None = None,
        *,
        timeout: float | None = None,
    ) -> Reply[Any]:
        """Answer a request given as plain data. Cancelling drops its rows from the queue."""
        trace = trace or Trace()
        allowance = Allowance(self.settings.limits)
        request = _validate(task, payload, allowance)
        model = self.catalog.find_for(task, request.model)
        trace.model = model.name
        doing = model.doing(task)
        doing.check_options(request, allowance)
        model.check_available()
        limit = self.settings.request_timeout
        seconds = min(limit, timeout or limit)
        try:
            async with asyncio.timeout(seconds):
                results = await self._run(model, doing, request, allowance, trace)
        except TimeoutError:
            whose = "--request-timeout" if seconds == limit else "the request's timeout"
            raise DeadlineExceededError(f"no answer within {seconds:g} s ({whose})") from None
        self.metrics.observe_results(model.name, doing, results)
        usage = Usage(tokens=allowance.tokens)
        return Reply(model=model.name, version=model.version, results=results, usage=usage)

    async def _run(
        self, model: Model, task: AnyTask, request: Request, allowance: Allowance, trace: Trace
    ) -> list[Any]:
        started = time.perf_counter()
        inputs = await self._encode_all(task, request, allowance)
        job = Job(inputs)
        self._scheduler.submit(model, job)
        results = await asyncio.wrap_future(job.future)
        trace.tokenize = job.queued_at - started
        trace.queue = (job.started_at or job.queued_at) - job.queued_at
        return results

    async def _encode_all(
        self, task: AnyTask, request: Request, allowance: Allowance
    ) -> list[Encoded[Any]]:
        sizes = [task.characters(item, request) for item in request.inputs]
        if sum(sizes) <= _INLINE_CHARACTERS:
            return _encode(task, request, allowance, range(len(sizes)))
        # A part at a time, so that requests take turns in the pool, and a cancelled one stops.
        loop, inputs = asyncio.get_running_loop(), []
        for _, part in groupby(
            enumerate(accumulate(sizes)), lambda end: end[1] // _PART_CHARACTERS
        ):
            indices = [index for index, _ in part]
            inputs += await loop.run_in_executor(
                self._encoders, _encode, task, request, allowance, indices
            )
        return inputs


def holds(check: Callable[[], None]) -> bool:
    """For transports that report health as a flag."""
    try:
        check()
    except NotReadyError:
        return False
    return True


def _validate(task: type[AnyTask], payload: object, allowance: Allowance) -> Request:
    if not isinstance(payload, dict):
        raise InvalidRequestError('the request must be an object, such as {"inputs": ...}')
    if isinstance(inputs := payload.get("inputs"), list):
        allowance.check("inputs", len(inputs), "max_inputs")
    try:
        return task.request_type.model_validate(payload)
    except ValidationError as error:
        raise InvalidRequestError(describe_invalid(error)) from None


def _encode(
    task: AnyTask, request: Request, allowance: Allowance, indices: Sequence[int]
) -> list[Encoded[Any]]:
    inputs = []
    for index in indices:
        try:
            inputs.append(task.encode(request.inputs[index], request, allowance))
        except InvalidRequestError as error:
            raise type(error)(f"inputs[{index}]: {error}") from None
    return inputs
