"""The way of a request: validate, encode, schedule, decode."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field, ValidationError
from typing_extensions import TypedDict

from berth.engine.catalog import Catalog
from berth.engine.job import Job
from berth.engine.metrics import Metrics, Trace
from berth.engine.model import Model, load_model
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
_CHARACTERS_PER_INPUT = 100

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
        load = partial(
            load_model, repository, settings=settings, open_backend=start_runtime(settings)
        )
        self.catalog = Catalog(repository, load, wanted)
        self.catalog.load()
        self._encoders = ThreadPoolExecutor(settings.threads, "berth-encoder")
        self._scheduler = Scheduler(
            cores=settings.threads,
            wide_cores=settings.wide_threads,
            max_wait=settings.max_queue_wait,
            metrics=self.metrics,
        )

    def close(self) -> None:
        self._scheduler.close()
        self._encoders.shutdown(cancel_futures=True)

    def check_alive(self) -> None:
        if self._scheduler.crashed:
            raise NotReadyError("a worker has died. Restart the server.")

    def check_ready(self) -> None:
        self.check_alive()
        self.catalog.check_ready()

    async def predict(
        self, task: type[AnyTask], payload: object, trace: Trace | None = None
    ) -> Reply[Any]:
        """Answer a request given as plain data. Cancelling drops its rows from the queue."""
        trace = trace or Trace()
        allowance = Allowance(self.settings.limits)
        request = _validate(task, payload, allowance)
        model = self.catalog.find_for(task.name, request.model)
        trace.model = model.name
        model.task.check_options(request, allowance)
        try:
            async with asyncio.timeout(self.settings.request_timeout):
                results = await self._run(model, request, allowance, trace)
        except TimeoutError:
            raise DeadlineExceededError(
                f"no answer within the limit of {self.settings.request_timeout:g} s "
                "(--request-timeout)"
            ) from None
        self.metrics.observe_results(model.name, results)
        usage = Usage(tokens=allowance.tokens)
        return Reply(model=model.name, version=model.version, results=results, usage=usage)

    async def _run(
        self, model: Model, request: Request, allowance: Allowance, trace: Trace
    ) -> list[Any]:
        started = time.perf_counter()
        if _is_small(request):
            inputs = _encode(model.task, request, allowance)
        else:
            loop = asyncio.get_running_loop()
            inputs = await loop.run_in_executor(
                self._encoders, _encode, model.task, request, allowance
            )
        job = Job(inputs)
        self._scheduler.submit(model, job)
        results = await asyncio.wrap_future(job.future)
        trace.tokenize = job.queued_at - started
        trace.queue = (job.started_at or job.queued_at) - job.queued_at
        trace.inference = time.perf_counter() - job.queued_at - trace.queue
        return results


def _validate(task: type[AnyTask], payload: object, allowance: Allowance) -> Request:
    if not isinstance(payload, dict):
        raise InvalidRequestError('the request must be an object, such as {"inputs": ...}')
    if isinstance(inputs := payload.get("inputs"), list):
        allowance.check("inputs", len(inputs), "max_inputs")
    try:
        return task.request_type.model_validate(payload)
    except ValidationError as error:
        raise InvalidRequestError(describe_invalid(error)) from None


def _is_small(request: Request) -> bool:
    characters = _CHARACTERS_PER_INPUT * len(request.inputs)
    for item in request.inputs:
        texts = [item] if isinstance(item, str) else vars(item).values()
        characters += sum(len(text) for text in texts if text)
    return characters <= _INLINE_CHARACTERS


def _encode(task: AnyTask, request: Request, allowance: Allowance) -> list[Encoded[Any]]:
    inputs = []
    for index, item in enumerate(request.inputs):
        try:
            inputs.append(task.encode(item, request, allowance))
        except InvalidRequestError as error:
            raise type(error)(f"inputs[{index}]: {error}") from None
    return inputs
