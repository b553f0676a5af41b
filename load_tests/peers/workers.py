"""Threads that run the waiting rows, one by one or in batches of like length."""

import threading
from collections.abc import Callable, Sized
from concurrent.futures import Future

_MOST_PADDING = 0.15

Waiting = tuple[Sized, Future]


class Workers:
    def __init__(self, predict: Callable[[list], list], runs: int, batch_tokens: int) -> None:
        self._predict, self._runs, self._batch_tokens = predict, runs, batch_tokens
        self._waiting: list[Waiting] = []
        self._arrival = threading.Condition()
        for _ in range(runs):
            threading.Thread(target=self._work, daemon=True).start()

    def submit(self, rows: list[Sized]) -> list[Future]:
        entries = [(row, Future()) for row in rows]
        with self._arrival:
            self._waiting += entries
            self._arrival.notify(len(entries))
        return [future for _, future in entries]

    def _work(self) -> None:
        while True:
            with self._arrival:
                self._arrival.wait_for(lambda: self._waiting)
                rows, futures = zip(*self._take(), strict=True)
            try:
                for future, result in zip(futures, self._predict(list(rows)), strict=True):
                    future.set_result(result)
            except Exception as error:
                for future in futures:
                    future.set_exception(error)

    def _take(self) -> list[Waiting]:
        """The oldest row, and those nearest to it in length. It never waits for more."""
        share = -(-len(self._waiting) // self._runs)  # Leave the other runs their part.
        batch = [self._waiting.pop(0)]
        lengths = [len(batch[0][0])]
        for entry in sorted(self._waiting, key=lambda entry: abs(len(entry[0]) - lengths[0])):
            lengths.append(len(entry[0]))
            padded = len(lengths) * max(lengths)
            too_ragged = sum(lengths) < padded * (1 - _MOST_PADDING)
            if len(lengths) > share or padded > self._batch_tokens or too_ragged:
                break
            batch.append(entry)
        taken = {future for _, future in batch}
        self._waiting = [entry for entry in self._waiting if entry[1] not in taken]
        return batch
