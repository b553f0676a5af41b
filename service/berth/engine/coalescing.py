"""Joins single-input requests that arrive together, so that they travel as one request.

On a GPU, a short text takes less time to run than Python takes to tokenize, queue and decode a
request. A group pays most of that cost once. No timer is involved, and no request waits for another
to arrive: a group is the requests that the event loop reads in two successive turns.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from berth.engine.model import LoadedModel
from berth.engine.trace import Trace
from berth.tasks import AnyTask
from berth.tasks.base import Request
from berth.tasks.limits import RequestBudget
from berth.tasks.prepared import Prepared

# A group answers when its last input has run, which would delay the requests of a slower model.
_MOST_SECONDS_PER_TOKEN = 50e-6
_MOST_INPUTS = 64
_MOST_CHARACTERS_PER_INPUT = 1000
# A group has one turn in the queue. Behind a long queue, requests do better with a turn each.
_MOST_QUEUED_SEQUENCES = 64


@dataclass(slots=True)
class Work:
    """A checked request, and the version that answers it."""

    model: LoadedModel
    task: AnyTask
    request: Request
    budget: RequestBudget
    seconds: float
    """The request's timeout."""
    deadline: float
    """When the request times out, by the event loop's clock."""
    trace: Trace
    on_prepared: Callable[[Prepared[Any]], None] | None = None


Run = Callable[[Work], Awaitable[list[Any]]]


@dataclass(slots=True)
class _Group:
    options: dict[str, Any]
    members: list[tuple[Work, "asyncio.Future[list[Any] | None]"]] = field(default_factory=list)
    """Each request, and the future of its results. A result of None tells it to run alone."""
    running: "asyncio.Task[None] | None" = None


class Coalescer:
    """Runs each request through `run`: in a group if it can join one, and otherwise alone.

    A request raises `TimeoutError` at its deadline, and a group has one timer for all its members.
    `queued` says how many of an API key's sequences are waiting in the scheduler. A group is one
    key's, since it is admitted and queued as one request.
    """

    def __init__(self, run: Run, queued: Callable[[str], int]) -> None:
        self._run, self._queued = run, queued
        self._open: dict[tuple[AnyTask, str], _Group] = {}
        """The groups that are still forming, by bound task and API key name."""

    async def run(self, work: Work) -> list[Any]:
        key_name = work.trace.key_name
        if self._queued(key_name) > _MOST_QUEUED_SEQUENCES or not _may_join(work):
            return await self._run_in_time(work)
        loop = asyncio.get_running_loop()
        time_left = work.seconds - work.trace.load
        options = {**vars(work.request), "inputs": None, "seconds": time_left}
        group = self._open.get(kind := (work.task, key_name))
        if not (group and group.options == options and len(group.members) < _MOST_INPUTS):
            group = self._open[kind] = _Group(options)
            # A request takes a turn to get here from its socket. Closing after only one turn would
            # miss those that were read meanwhile, and keep the groups small.
            loop.call_soon(loop.call_soon, self._close, kind, group)
        group.members.append((work, answer := loop.create_future()))
        try:
            results = await answer
        except asyncio.CancelledError:
            if group.running:  # The cancelled input must leave the queue, so rerun the others.
                group.running.cancel()
                _send_alone(group)
            raise
        return results or await self._run_in_time(work)

    async def _run_in_time(self, work: Work) -> list[Any]:
        async with asyncio.timeout_at(work.deadline):
            return await self._run(work)

    def _close(self, kind: tuple[AnyTask, str], group: _Group) -> None:
        if self._open.get(kind) is group:
            del self._open[kind]
        group.members = [member for member in group.members if not member[1].done()]
        if len(group.members) > 1:
            group.running = asyncio.create_task(self._run_together(group))
        else:
            _send_alone(group)

    async def _run_together(self, group: _Group) -> None:
        """Runs a group. After any error but a timeout, members rerun alone, to isolate it."""
        first, prepared = group.members[0][0], list[Prepared[Any]]()
        inputs = [work.request.inputs[0] for work, _ in group.members]
        joined = replace(
            first,
            request=first.request.model_copy(update={"inputs": inputs}),
            budget=RequestBudget(first.budget.limits),
            trace=Trace(key_name=first.trace.key_name),
            on_prepared=prepared.append,
        )
        try:
            results = await self._run_in_time(joined)
        except TimeoutError:
            for _, answer in group.members:
                if not answer.done():
                    answer.set_exception(TimeoutError)
            return None
        except Exception:
            return _send_alone(group)
        tokens = prepared[0].token_counts()
        for index, (work, answer) in enumerate(group.members):
            if not answer.done():
                work.budget.tokens = tokens[index]
                work.trace.take_stages(joined.trace)
                if work.on_prepared:
                    work.on_prepared(prepared[0].only(index))
                answer.set_result([results[index]])
        return None


def _may_join(work: Work) -> bool:
    inputs = work.request.inputs
    return (
        len(inputs) == 1
        and work.task.runs_model
        and work.model.seconds_per_token < _MOST_SECONDS_PER_TOKEN
        and work.task.characters(inputs[0], work.request) <= _MOST_CHARACTERS_PER_INPUT
    )


def _send_alone(group: _Group) -> None:
    for _, answer in group.members:
        if not answer.done():
            answer.set_result(None)
