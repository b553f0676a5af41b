"""Runs the queue of all models on one device, with a worker thread for each core."""

import logging
import math
import sys
import threading
import time
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from berth.backends.base import DeviceLostError, Floats
from berth.engine.job import Job, Ticket
from berth.engine.metrics import Metrics
from berth.engine.model import LoadedModel
from berth.engine.policy import Cores, Queue
from berth.errors import (
    BackendAwayError,
    LimitExceededError,
    ModelFailedError,
    NotReadyError,
    OverloadedError,
)

logger = logging.getLogger(__name__)


class Scheduler:
    """There is no timer: a free worker takes what waits, and batches form while all are busy."""

    def __init__(self, *, cores: int, wide_cores: int, max_wait: float, metrics: Metrics) -> None:
        self._cores = Cores(cores, wide_cores)
        self._max_wait = max_wait
        self._metrics = metrics
        self._queue: Queue[LoadedModel, Ticket] = Queue()
        self._changed = threading.Condition()
        self._closed = False
        self.crashed = False
        metrics.gauge("queue_rows", "Rows waiting to run.", lambda: self._queue.rows)
        metrics.gauge("queue_wait_seconds", "Time to run all that waits.", self._backlog)
        self._workers = [
            threading.Thread(target=self._work, name=f"berth-worker-{index}", daemon=True)
            for index in range(cores)
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, model: LoadedModel, job: Job, timeout: float = math.inf) -> None:
        """Queue all of a job's rows, or none. Cancelling its future drops those that still wait."""
        tickets = job.tickets(model.batch_limits)
        with self._changed:
            if self._closed:
                raise NotReadyError("the server is stopping")
            self.admit(model, len(tickets), sum(job.work), timeout)
            self._queue.add(model, job.future, tickets)
            self._changed.notify()
        job.future.add_done_callback(partial(self._discard, model))

    def close(self) -> None:
        self._abandon_queue()
        for worker in self._workers:
            worker.join()

    def admit(self, model: LoadedModel, rows: int, work: int, timeout: float) -> None:
        """Raise if a request of this size would wait too long for others' work."""
        ahead = self._seconds_ahead(rows)
        own = ahead.pop(model, 0.0)
        # Models take turns, so another model delays this one by no more than this one's own work.
        turn = own + model.seconds_for(max(work, model.batch_limits.max_tokens))
        wait = (own + sum(min(seconds, turn) for seconds in ahead.values())) / self._cores.total
        # Admitted up to the deadline itself, every request would be dropped just as it ran.
        limit = min(self._max_wait, timeout / 2)
        if wait > limit:
            whose = "--max-queue-wait" if limit == self._max_wait else "half of its timeout"
            raise OverloadedError(
                f"the expected wait, {wait:.1f} s, is over the limit of {limit:g} s ({whose}). "
                "Try again later.",
                retry_after=math.ceil(wait - limit),
            )

    def has_room(self, *, for_one_core: bool) -> bool:
        """Nothing waits, and one core is free, or else all are."""
        return not self._queue.rows and self._cores.free >= (
            1 if for_one_core else self._cores.total
        )

    def _backlog(self) -> float:
        return sum(self._seconds_ahead(math.inf).values()) / self._cores.total

    def _seconds_ahead(self, turns: float) -> dict[LoadedModel, float]:
        with self._changed:
            ahead = self._queue.work_ahead(turns)
            return {model: model.seconds_for(work) for model, work in ahead}

    def _discard(self, model: LoadedModel, request: Hashable) -> None:
        with self._changed:
            self._queue.discard(model, request)
            if model.second_pass:
                self._queue.discard(model.second_pass.model, request)

    def _work(self) -> None:
        batch: list[Ticket] = []
        try:
            while taken := self._next_batch():
                model, batch, cores = taken
                self._run(model, batch, cores)
                with self._changed:
                    self._cores.release(cores)
                # An idle worker must not keep a model or a request alive.
                del taken, model
                batch = []
        except BaseException:
            logger.exception("A worker died. This server must be restarted.")
            self.crashed = True
            for ticket in batch:
                ticket.job.fail(NotReadyError("the worker that ran this request died"))
            self._abandon_queue()

    def _next_batch(self) -> tuple[LoadedModel, list[Ticket], int] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or (self._queue.rows and self._cores.free))
            if self._closed:
                return None
            model, batch, cores = self._cores.take(self._queue)
            if self._queue.rows and self._cores.free:
                self._changed.notify()
            return model, batch, cores

    def _run(self, model: LoadedModel, batch: list[Ticket], cores: int) -> None:
        started, rows = time.perf_counter(), [ticket.row for ticket in batch]
        for ticket in batch:
            ticket.job.started_at = ticket.job.started_at or started
        try:
            outputs = model.run(rows, wide=cores > 1)
        except BackendAwayError as error:
            for ticket in batch:
                ticket.job.fail(BackendAwayError(str(error)))
            return
        except DeviceLostError:
            raise
        except Exception as error:
            if len(batch) == 1:
                self._fail(model, batch[0], f"the runtime raised {type(error).__name__}")
                return
            # Find the row at fault, so that its neighbours are still answered.
            for ticket in batch:
                if not ticket.job.future.done():
                    self._run(model, [ticket], cores)
            return

        seconds = time.perf_counter() - started
        model.note_speed([ticket.size for ticket in batch], seconds * cores)
        self._metrics.observe_batch(model.reference, len(rows), sum(map(len, rows)), seconds)
        self._decode(model, batch, outputs, cores)

    def _decode(
        self, model: LoadedModel, batch: list[Ticket], outputs: Sequence[Floats], cores: int
    ) -> None:
        started, work = time.perf_counter(), 0
        again: list[list[Ticket]] = []
        all_finite = np.isfinite(np.concatenate(outputs, axis=None)).all()
        for ticket, output in zip(batch, outputs, strict=True):
            if not (all_finite or np.isfinite(output).all()):
                self._fail(model, ticket, "its output is NaN or infinite")
            elif ticket.job.deliver(ticket, output):
                work += ticket.job.work[ticket.input_index]
                try:
                    if tickets := self._tickets_if_close(model, ticket):
                        again.append(tickets)
                    else:
                        ticket.job.decode(ticket)
                except (LimitExceededError, OverloadedError) as error:  # The reply is too large.
                    ticket.job.fail(error)
                except Exception as error:
                    self._fail(model, ticket, f"decoding its output raised {type(error).__name__}")
        if work:
            seconds = time.perf_counter() - started
            model.note_decoding(work, seconds * cores)
            self._metrics.observe_decoding(model.reference, seconds)
        if again and model.second_pass:
            self._queue_again(model.second_pass.model, again)

    def _tickets_if_close(self, model: LoadedModel, ticket: Ticket) -> list[Ticket]:
        """Those of the input's second pass, if it needs one."""
        if not (second_pass := model.second_pass):
            return []
        job = ticket.job
        is_close = job.margin(ticket) < second_pass.threshold
        second_pass.note(job.work[ticket.input_index], is_close)
        self._metrics.observe_margin(model.reference, is_close)
        return job.run_again(ticket, second_pass.model.batch_limits) if is_close else []

    def _queue_again(self, model: LoadedModel, inputs: list[list[Ticket]]) -> None:
        """With no admission, which priced the second pass when it let the request in."""
        with self._changed:
            if not self._closed:
                for tickets in inputs:
                    # A job that ends after this check waits for the lock, then discards its rows.
                    if not (future := tickets[0].job.future).done():
                        self._queue.add(model, future, tickets)
                self._changed.notify()
                return
        for tickets in inputs:
            tickets[0].job.fail(NotReadyError("the server is stopping"))

    def _fail(self, model: LoadedModel, ticket: Ticket, cause: str) -> None:
        reason = f"{model.reference} failed on this input: {cause}"
        error = ModelFailedError(reason, index=ticket.input_index)
        logger.error(error, exc_info=sys.exception(), extra={"request_id": ticket.job.request_id})
        ticket.job.fail(error)

    def _abandon_queue(self) -> None:
        abandoned = []
        with self._changed:
            self._closed = True
            while self._queue.rows:
                abandoned += self._queue.take()[1]
            self._changed.notify_all()
        for ticket in abandoned:
            ticket.job.fail(NotReadyError("the server is stopping"))
