"""Sends copies of answered requests to a shadow version, and counts how often it agrees.

The reply is complete before a copy is made. A copy runs only while the queue is empty, on a thread
of the lowest priority, so a request that arrives meanwhile still gets every core.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

from berth.backends.base import Backend, Floats, Session
from berth.engine.job import Job
from berth.engine.metrics import Metrics
from berth.engine.model import LoadedModel, SentRequest
from berth.engine.scheduler import Scheduler
from berth.errors import BackendUnavailableError, BerthError, NotReadyError
from berth.registry.catalog import check_fits
from berth.registry.routes import Entry
from berth.registry.store import Store
from berth.repository.layout import Reference
from berth.repository.manifest import Manifest
from berth.tasks import AnyTask
from berth.tasks.agreement import agreement_of
from berth.tasks.limits import RequestBudget, RequestLimits
from berth.tasks.prepared import Prepared
from berth.tokenization.batch import TokenBatch

logger = logging.getLogger(__name__)

_MOST_COPIES = 4
# If a request is larger than this, only its first inputs are copied.
_MOST_CHARACTERS = 32_000
_WAIT_SECONDS, _POLL_SECONDS = 0.2, 0.01


@dataclass(frozen=True)
class Answered:
    """A request, and the results that the live version gave it."""

    sent: SentRequest
    other_labels: Collection[str]
    live: Manifest
    results: list[Any]

    def first(self, count: int) -> "Answered":
        inputs = self.sent.payload["inputs"]
        inputs = inputs[:count] if isinstance(inputs, list) else inputs
        sent = replace(self.sent, payload={**self.sent.payload, "inputs": inputs}, request=None)
        return replace(self, sent=sent, results=self.results[:count])


@dataclass(frozen=True)
class Differences:
    """A shadow's results that differ from the live version's, by the index of their input."""

    shadow: Reference
    results: dict[int, Any]


OnCompared = Callable[[Differences | None], None]


class Shadows:
    """Runs the copies for all shadow versions, on a scheduler of their own."""

    def __init__(
        self,
        store: Store[LoadedModel],
        limits: RequestLimits,
        metrics: Metrics,
        live: Scheduler,
        backend: Backend,
    ) -> None:
        self._store, self._limits, self._metrics = store, limits, metrics
        # If a run cannot be preempted, it starts only while nothing else runs.
        self._has_spare_capacity = partial(live.has_room, for_one_core=backend.runs_in_caller)
        self._copies: set[asyncio.Task[Differences | None]] = set()
        # Only inference gets the lowest priority: a preempted thread must not hold the GIL.
        self._tokenizer = ThreadPoolExecutor(1, "berth-shadow-tokenizer")
        self._runner = ThreadPoolExecutor(
            1, "berth-shadow", _take_lowest_priority if backend.runs_in_caller else None
        )
        self._scheduler: Scheduler | None = None

    def close(self) -> None:
        if self._scheduler:
            self._scheduler.close()
        for pool in (self._tokenizer, self._runner):
            pool.shutdown(cancel_futures=True)

    def offer(
        self,
        shadow: Entry,
        answered: Answered,
        characters: Iterable[int],
        on_compared: OnCompared | None = None,
    ) -> None:
        """Copies a request to `shadow`, given the size of each input.

        `on_compared` is called once: with None if the copy was skipped, failed or was cancelled.
        """
        totals = accumulate(characters if len(self._copies) < _MOST_COPIES else ())
        count = len(list(takewhile(lambda total: total <= _MOST_CHARACTERS, totals)))
        self._metrics.count_shadowed(shadow.reference, "skipped", len(answered.results) - count)
        if count:
            work = asyncio.create_task(self._follow(shadow, answered.first(count)))
            self._copies.add(work)
            work.add_done_callback(self._copies.discard)
            if on_compared:
                work.add_done_callback(lambda w: on_compared(None if w.cancelled() else w.result()))
        elif on_compared:
            on_compared(None)

    async def _follow(self, shadow: Entry, answered: Answered) -> Differences | None:
        count, inputs = self._metrics.count_shadowed, len(answered.results)
        try:
            differing = await self._differing(shadow, answered)
        except NotReadyError:
            outcome = "failed" if self._store.has_failed(shadow) else "skipped"
            count(shadow.reference, outcome, inputs)
        except Exception as error:
            if not isinstance(error, BerthError):  # Its message might hold a user's text.
                logger.error("The shadow %s raised %s", shadow.reference, type(error).__name__)
            count(shadow.reference, "failed", inputs)
        else:
            count(shadow.reference, "agreed", inputs - len(differing))
            count(shadow.reference, "differed", len(differing))
            return Differences(shadow.reference, differing)
        return None

    async def _differing(self, shadow: Entry, answered: Answered) -> dict[int, Any]:
        await asyncio.sleep(_POLL_SECONDS)  # The reply goes first.
        if not self._has_spare_capacity():
            raise NotReadyError("there is no spare capacity")
        check_fits(answered.sent.task, shadow.name, shadow.manifest)
        loop = asyncio.get_running_loop()
        slot = self._store.acquire(shadow, evicts=False)
        try:
            model = await slot.wait()
            bound, job = await loop.run_in_executor(self._tokenizer, self._encode, model, answered)
            # A separate queue and metrics keep shadows out of admission control and autoscaling.
            self._scheduler = self._scheduler or Scheduler(
                cores=1, intra_op_cores=1, max_wait=math.inf, metrics=Metrics()
            )
            self._scheduler.submit(self._in_background(model), job)
            actual = await asyncio.wrap_future(job.future)
        finally:
            self._store.release(slot)
        is_same = agreement_of(bound, answered.sent.payload, answered.live).is_same
        pairs = enumerate(zip(actual, answered.results, strict=True))
        differing = ((index, own) for index, (own, live) in pairs if not is_same(own, live))
        return await loop.run_in_executor(self._tokenizer, lambda: dict(differing))

    def _encode(self, model: LoadedModel, answered: Answered) -> tuple[AnyTask, Job]:
        budget = RequestBudget(self._limits)
        task, request = answered.sent.bind(model, budget, answered.other_labels)
        # Tokenize one by one, since a batch would use every core.
        return task, Job(Prepared.of(task.encode(item, request, budget) for item in request.inputs))

    def _in_background(self, model: LoadedModel) -> LoadedModel:
        """A copy of `model` that runs at low priority, with a separate speed estimate."""
        twin = copy(model)
        twin.session = _Background(model.session, self._runner, self._has_spare_capacity)
        if second := model.second_pass:
            twin.second_pass = replace(second, model=self._in_background(second.model))
        return twin


class _Background(Session):
    """A session that runs on the low-priority thread, and only while there is spare capacity."""

    def __init__(
        self, session: Session, thread: ThreadPoolExecutor, may_run: Callable[[], bool]
    ) -> None:
        self._session, self._thread, self._may_run = session, thread, may_run

    def run(self, batch: TokenBatch, *, intra_op: bool = False) -> Floats:
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self._may_run():
            if time.monotonic() > deadline:
                raise BackendUnavailableError("there is no spare capacity")
            time.sleep(_POLL_SECONDS)
        return self._thread.submit(self._session.run, batch).result()


def _take_lowest_priority() -> None:
    with suppress(AttributeError, OSError):  # Only Linux has SCHED_IDLE, which is per thread.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
