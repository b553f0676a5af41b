"""One request on its way through the scheduler: its sequences, their outputs and its results."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from berth.backends.base import Floats
from berth.engine.batching import Cost
from berth.engine.model import LoadedModel, SecondPass
from berth.errors import LimitExceededError
from berth.tasks.logits import Logits
from berth.tasks.prepared import Encoded, Packed, Prepared
from berth.tokenization.batch import TokenBatch
from berth.tokenization.tensorizer import pack


class DecodingError(Exception):
    """A task raised while it decoded this input."""

    def __init__(self, input_index: int | None) -> None:
        self.input_index = input_index


@dataclass(slots=True)
class Completed:
    """The inputs that one batch finished."""

    work: int = 0
    """The work of the inputs that now have all of their outputs."""
    run_again: dict["Job", list[int]] = field(default_factory=dict)
    """The sequences to run again in fp32, because their int8 result was a close call."""


@dataclass(slots=True)
class _Input:
    """An input that is decoded on its own."""

    index: int
    encoded: Encoded[Any]
    sequences: range
    outputs: dict[int, Logits] = field(default_factory=dict)
    delivered: int = 0


class Job:
    """A tokenized request, which collects its outputs and resolves `future` with its results.

    `batch` has the packed inputs' sequences, then those that the other inputs share, and then each
    other input's. The packed inputs are decoded together at their end. Any other input is decoded
    as soon as its own sequences and the shared ones have run, so that large outputs do not pile up.
    `count_bytes` is called with the size of each result, and may raise to refuse the job.
    """

    def __init__(
        self,
        prepared: Prepared[Any],
        request_id: str = "",
        count_bytes: Callable[[int], None] = lambda _: None,
        bytes_of: Callable[[Any], int] = lambda _: 0,
        count_rechecks: Callable[[int, int], None] = lambda _checked, _close: None,
        key_name: str = "",
    ) -> None:
        self._count_rechecks = count_rechecks
        self.request_id, self.key_name = request_id, key_name
        self.future: Future[list[Any]] = Future()
        self.queued_at = time.perf_counter()
        self.started_at: float | None = None
        self.costs: list[Cost] = []
        """Each sequence's cost, on the model that the job was submitted to."""
        self._count_bytes, self._bytes_of = count_bytes, bytes_of
        self._packed = packed = prepared.packed
        self._packed_count = self._packed_left = len(packed.inputs) if packed else 0
        self._packed_outputs: Floats | None = None
        self._owners: list[_Input] = []
        """The input that owns each unpacked sequence. The first input owns the shared ones."""
        rows = list(next((own.shared for own in prepared.encoded.values()), ()))
        self._shared = range(self._packed_count, self._packed_count + len(rows))
        self._shared_outputs: dict[int, Logits] = {}
        self._waiting: list[_Input] = []
        """Inputs whose own sequences have run before the shared ones."""
        for index, encoded in prepared.encoded.items():
            first = self._packed_count + len(rows)
            rows += encoded.rows
            own = _Input(index, encoded, range(first, first + len(encoded.rows)))
            self._owners += [own] * (len(rows) - len(self._owners))
        batches = [packed.batch] if packed else []
        if rows:
            batches.append(pack(rows))
        self.batch = TokenBatch.concatenate(batches)
        self._results: list[Any] = [None] * len(prepared)
        self._results_left = len(prepared)
        self._lock = threading.Lock()

    def input_of(self, sequence: int) -> int:
        if self._packed and sequence < self._packed_count:
            return self._packed.inputs[sequence]
        return self._owners[sequence - self._packed_count].index

    def deliver(
        self,
        sequences: list[int],
        batch: TokenBatch,
        output: Floats,
        model: LoadedModel,
        completed: Completed,
    ) -> None:
        """Stores `model`'s output for `sequences`, run as `batch`, and decodes finished inputs."""
        if self._owners:
            views = batch.split(output, per_sequence=model.manifest.has_output_per_sequence)
            for sequence, view in zip(sequences, views, strict=True):
                if sequence in self._shared:
                    self._deliver_shared(sequence, view, model.second_pass, completed)
                elif sequence >= self._packed_count:
                    self._deliver_one(sequence, view, model.second_pass, completed)
            lines = [line for line, own in enumerate(sequences) if own < self._packed_count]
            sequences, output = [sequences[line] for line in lines], output[lines]
        if self._packed and sequences:
            self._deliver_packed(self._packed, sequences, output, model.second_pass, completed)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)
        with self._lock:
            self._results = []  # The error's traceback keeps this job alive.

    def _deliver_packed(
        self,
        packed: Packed[Any],
        sequences: list[int],
        output: Floats,
        second_pass: SecondPass | None,
        completed: Completed,
    ) -> None:
        with self._lock:
            if self._packed_outputs is None:
                self._packed_outputs = np.empty((self._packed_count, output.shape[1]), np.float32)
            outputs = self._packed_outputs
            outputs[sequences] = output
            self._packed_left -= len(sequences)
            if self._packed_left or self.future.done():
                return
        completed.work += (work := self._work_of(range(self._packed_count)))
        blamed = packed.inputs[0] if self._packed_count == 1 else None
        if second_pass:
            margins = _decoded(packed.margins, outputs, blamed)
            close = np.flatnonzero(margins < second_pass.threshold).tolist()
            second_pass.note(work, self._work_of(close))
            self._count_rechecks(len(margins), len(close))
            if close:
                self._packed_left = len(close)
                completed.run_again.setdefault(self, []).extend(close)
                return
        self._count_bytes(packed.reply_bytes)
        self._finish(packed.inputs, _decoded(packed.postprocess, outputs, blamed))

    def _deliver_shared(
        self, sequence: int, output: Logits, second_pass: SecondPass | None, completed: Completed
    ) -> None:
        with self._lock:
            # A copy, since a view would keep its whole batch's output alive.
            self._shared_outputs[sequence] = output.copy()
            if len(self._shared_outputs) < len(self._shared) or self.future.done():
                return
            waiting, self._waiting = self._waiting, []
        for own in waiting:
            self._decode(own, second_pass, completed)

    def _deliver_one(
        self, sequence: int, output: Logits, second_pass: SecondPass | None, completed: Completed
    ) -> None:
        own = self._owners[sequence - self._packed_count]
        encoded, outputs = own.encoded, own.outputs
        if encoded.shrink:
            shrink = partial(encoded.shrink, sequence - own.sequences.start)
            output = _decoded(shrink, output, own.index)
        with self._lock:
            if encoded.merge:
                outputs[0] = encoded.merge(outputs[0], output) if outputs else output
            else:
                outputs[sequence] = output
            own.delivered += 1
            if own.delivered < len(own.sequences) or self.future.done():
                return
            if len(self._shared_outputs) < len(self._shared):
                self._waiting.append(own)
                return
        self._decode(own, second_pass, completed)

    def _decode(self, own: _Input, second_pass: SecondPass | None, completed: Completed) -> None:
        encoded, in_order = own.encoded, [self._shared_outputs[key] for key in self._shared]
        in_order += [own.outputs.pop(key) for key in sorted(own.outputs)]
        completed.work += (work := self._work_of(own.sequences))
        if second_pass:
            is_close = bool(_decoded(encoded.margin, in_order, own.index) < second_pass.threshold)
            second_pass.note(work, work * is_close)
            self._count_rechecks(1, is_close)
            if is_close:
                own.delivered = 0
                completed.run_again.setdefault(self, []).extend(own.sequences)
                return
        result = _decoded(encoded.decode, in_order, own.index)
        self._count_bytes(self._bytes_of(result))
        self._finish([own.index], [result])

    def _work_of(self, sequences: Sequence[int]) -> int:
        return sum([self.costs[sequence].work for sequence in sequences])

    def _finish(self, indices: Sequence[int], results: list[Any]) -> None:
        with self._lock:
            if not (everything := self._results):  # The job has failed.
                return
            for index, result in zip(indices, results, strict=True):
                everything[index] = result
            self._results_left -= len(results)
            if self._results_left:
                return
        with suppress(InvalidStateError):  # The caller may have just given up.
            self.future.set_result(everything)


def _decoded(decode: Callable[[Any], Any], outputs: Any, input_index: int | None) -> Any:
    try:
        return decode(outputs)
    except LimitExceededError:  # The reply is too large.
        raise
    except Exception as error:
        raise DecodingError(input_index) from error
