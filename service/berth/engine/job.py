"""One request on its way through the scheduler."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from berth.engine.policy import BatchLimits, RowSize
from berth.tasks.base import Encoded, Logits
from berth.text.tensorizer import Row


@dataclass(frozen=True, slots=True, eq=False)
class Ticket:
    """A row, and where its output goes."""

    job: "Job"
    input_index: int
    row_index: int
    row: Row
    size: RowSize


class Job:
    """Decodes each input as soon as its rows have run, so that large outputs do not pile up."""

    def __init__(
        self,
        inputs: Sequence[Encoded[Any]],
        request_id: str = "",
        count_result: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """`count_result` sees each result as it is decoded, and may raise to refuse the job."""
        self.request_id = request_id
        self.future: Future[list[Any]] = Future()
        self.queued_at = time.perf_counter()
        self.started_at: float | None = None
        self.work = [0] * len(inputs)
        """Each input's, once its tickets are made."""
        self._inputs, self._count_result = inputs, count_result
        self._outputs: list[dict[int, Logits]] = [{} for _ in inputs]
        self._results: dict[int, Any] = {}
        self._lock = threading.Lock()

    def tickets(self, limits: BatchLimits) -> list[Ticket]:
        tickets = []
        for input_index, encoded in enumerate(self._inputs):
            for row_index, row in enumerate(encoded.rows):
                size = limits.size(len(row), len(row.mask_positions))
                self.work[input_index] += size.work
                tickets.append(Ticket(self, input_index, row_index, row, size))
        return tickets

    def deliver(self, ticket: Ticket, output: Logits) -> bool:
        """Returns whether the ticket's input is now ready to decode."""
        encoded, outputs = self._inputs[ticket.input_index], self._outputs[ticket.input_index]
        with self._lock:
            outputs[ticket.row_index] = output
            return len(outputs) == len(encoded.rows) and not self.future.done()

    def decode(self, ticket: Ticket) -> None:
        encoded, outputs = self._inputs[ticket.input_index], self._outputs[ticket.input_index]
        result = encoded.decode([outputs.pop(index) for index in range(len(encoded.rows))])
        self._count_result(result)
        with self._lock:
            self._results[ticket.input_index] = result
            if len(self._results) < len(self._inputs):
                return
            results = [self._results[index] for index in range(len(self._inputs))]
        with suppress(InvalidStateError):  # The caller may have just given up.
            self.future.set_result(results)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)
        with self._lock:
            self._results.clear()  # The error's traceback keeps this job alive.
