"""Runs the queue of all models on one device, with a worker thread for each core."""

import logging
import math
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from berth.backends.base import DeviceLostError, Floats
from berth.engine.admission import check_wait
from berth.engine.batching import Cores, Taken
from berth.engine.fairness import FairQueue
from berth.engine.job import Completed, DecodingError, Job
from berth.engine.metrics import Metrics
from berth.engine.model import LoadedModel
from berth.errors import (
    BackendUnavailableError,
    LimitExceededError,
    ModelFailedError,
    NotReadyError,
    OverloadedError,
)
from berth.tokenization.batch import TokenBatch, finite_sequences

logger = logging.getLogger(__name__)


class Scheduler:
    """Batches the sequences of all requests, and runs them.

    There is no timer: a free worker takes what waits, and batches form while all are busy.
    """

    def __init__(
        self, *, cores: int, intra_op_cores: int, max_wait: float, metrics: Metrics
    ) -> None:
        self._cores = Cores(cores, intra_op_cores)
        self._max_wait = max_wait
        self._metrics = metrics
        self._queue: FairQueue[LoadedModel, Job] = FairQueue()
        self._changed = threading.Condition()
        self._closed = False
        self.crashed = False
        metrics.gauge("queue_rows", "Sequences waiting in the queue.", lambda: self._queue.rows)
        self._workers = [
            threading.Thread(target=self._work, name=f"berth-worker-{index}", daemon=True)
            for index in range(cores)
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, model: LoadedModel, job: Job, timeout: float | None = math.inf) -> None:
        """Queues all of a job's sequences, or none. A `timeout` of None skips admission control.

        Cancelling the job's future drops the sequences that still wait.
        """
        job.costs = costs = model.batch_limits.costs(job.batch)
        with self._changed:
            if self._closed:
                raise NotReadyError("the server is stopping")
            if timeout is not None:
                work = sum([cost.work for cost in costs])
                self.admit(job.key_name, model, len(costs), work, timeout)
            self._queue.add(job.key_name, model, job, range(len(costs)), costs)
            self._changed.notify()
        job.future.add_done_callback(partial(self._discard, model, weakref.ref(job)))

    def close(self) -> None:
        self._abandon_queue()
        for worker in self._workers:
            worker.join()

    def admit(
        self, key_name: str, model: LoadedModel, rows: int, work: int, timeout: float
    ) -> None:
        """Raises `OverloadedError` if the work queued ahead would delay this request too long."""
        if not self._queue.rows:
            return
        with self._changed:
            ahead = self._queue.seconds_ahead(key_name, model, rows, work)
        check_wait(ahead / self._cores.total, self._max_wait, timeout)

    def queued(self, key_name: str) -> int:
        """How many of a key's sequences wait."""
        return self._queue.rows_of(key_name)

    def has_room(self, *, for_one_core: bool) -> bool:
        """Whether the queue is empty and all cores are free, or with `for_one_core` any core."""
        return not self._queue.rows and self._cores.free >= (
            1 if for_one_core else self._cores.total
        )

    def backlog(self) -> float:
        """The seconds that it would take to run all that waits."""
        with self._changed:
            return self._queue.backlog() / self._cores.total

    def _discard(self, model: LoadedModel, ended: "weakref.ref[Job]", _: Future[Any]) -> None:
        """Removes a finished or cancelled job's sequences from the queue.

        The reference is weak, or a job and its future would keep each other in memory.
        """
        if job := ended():
            with self._changed:
                self._queue.discard(job.key_name, model, job)
                if model.second_pass:
                    self._queue.discard(job.key_name, model.second_pass.model, job)
                if self._cores.can_start(self._queue):  # The job may have held up shorter ones.
                    self._changed.notify()

    def _work(self) -> None:
        taken: Taken[Job] = {}
        try:
            while turn := self._next_batch():
                model, taken, cores = turn
                self._run(model, taken, cores)
                with self._changed:
                    self._cores.release(cores)
                # An idle worker must not keep a model or a request alive.
                del turn, model
                taken = {}
        except BaseException:
            logger.exception("A worker died. This server must be restarted.")
            self.crashed = True
            for job in taken:
                job.fail(NotReadyError("the worker that ran this request died"))
            self._abandon_queue()

    def _next_batch(self) -> tuple[LoadedModel, Taken[Job], int] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._cores.can_start(self._queue))
            if self._closed:
                return None
            turn = self._cores.take(self._queue)
            if self._cores.can_start(self._queue):
                self._changed.notify()
            return turn

    def _run(self, model: LoadedModel, taken: Taken[Job], cores: int) -> None:
        started = time.perf_counter()
        parts = [job.batch.select(sequences) for job, sequences in taken.items()]
        batch = TokenBatch.concatenate(parts)
        for job in taken:
            job.started_at = job.started_at or started
        try:
            output = model.session.run(batch, intra_op=cores > 1)
        except BackendUnavailableError as error:
            for job in taken:
                job.fail(BackendUnavailableError(str(error)))
            return
        except DeviceLostError:
            raise
        except Exception as error:
            self._find_fault(model, taken, cores, f"the runtime raised {type(error).__name__}")
            return

        seconds = time.perf_counter() - started
        work = sum([job.costs[i].work for job, sequences in taken.items() for i in sequences])
        model.note_speed(len(batch), work, seconds * cores)
        self._metrics.observe_batch(model.reference, len(batch), len(batch.input_ids), seconds)
        self._decode(model, taken, parts, output, cores)

    def _find_fault(self, model: LoadedModel, taken: Taken[Job], cores: int, cause: str) -> None:
        """Runs each sequence of a failed batch alone, so that only the request at fault fails."""
        each = [(job, sequence) for job, sequences in taken.items() for sequence in sequences]
        for job, sequence in each:
            if len(each) == 1:
                self._fail(model, job, job.input_of(sequence), cause)
            elif not job.future.done():
                self._run(model, {job: [sequence]}, cores)

    def _decode(
        self,
        model: LoadedModel,
        taken: Taken[Job],
        parts: list[TokenBatch],
        output: Floats,
        cores: int,
    ) -> None:
        started, completed, end = time.perf_counter(), Completed(), 0
        per_sequence, all_finite = model.manifest.has_output_per_sequence, np.isfinite(output).all()
        for (job, sequences), part in zip(taken.items(), parts, strict=True):
            lines = len(part) if per_sequence else part.output_bounds(per_sequence=False)[-1]
            own, end = output[end : end + lines], end + lines
            if not (all_finite or np.isfinite(own).all()):
                finite = finite_sequences(own, part.output_bounds(per_sequence=per_sequence))
                at_fault = job.input_of(sequences[finite.argmin()])
                self._fail(model, job, at_fault, "its output is NaN or infinite")
                continue
            try:
                job.deliver(sequences, part, own, model, completed)
            except (LimitExceededError, OverloadedError) as error:  # The reply is too large.
                job.fail(error)
            except DecodingError as error:
                cause = f"decoding its output raised {type(error.__cause__).__name__}"
                self._fail(model, job, error.input_index, cause)
        if completed.work:
            seconds = time.perf_counter() - started
            model.note_decoding(completed.work, seconds * cores)
            self._metrics.observe_decoding(model.reference, seconds)
        if completed.run_again and model.second_pass:
            self._resubmit(model.second_pass.model, completed.run_again)

    def _resubmit(self, model: LoadedModel, taken: Taken[Job]) -> None:
        """Queues fp32 rechecks. They skip admission control, which has already counted them."""
        costs = {job: model.batch_limits.costs(job.batch.select(own)) for job, own in taken.items()}
        with self._changed:
            if not self._closed:
                for job, sequences in taken.items():
                    # A job that ends after this check waits for the lock, then discards its rows.
                    if not job.future.done():
                        self._queue.add(job.key_name, model, job, sequences, costs[job])
                self._changed.notify()
                return
        for job in taken:
            job.fail(NotReadyError("the server is stopping"))

    def _fail(self, model: LoadedModel, job: Job, input_index: int | None, cause: str) -> None:
        reason = f"{model.reference} failed on this input: {cause}"
        error = ModelFailedError(reason, index=input_index)
        logger.error(error, exc_info=sys.exception(), extra={"request_id": job.request_id})
        job.fail(error)

    def _abandon_queue(self) -> None:
        abandoned: set[Job] = set()
        with self._changed:
            self._closed = True
            while self._queue.rows:
                abandoned.update(self._queue.take()[1])
            self._changed.notify_all()
        for job in abandoned:
            job.fail(NotReadyError("the server is stopping"))
