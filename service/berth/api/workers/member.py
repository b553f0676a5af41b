"""A worker, as its supervisor sees it."""

import multiprocessing
import threading
from contextlib import suppress
from typing import Any

from prometheus_client import Metric

from berth.api.workers.channel import Channel, GoneError, answer
from berth.api.workers.worker import Assignment, run_worker

# Not fork: neither threads nor a GPU outlive one.
PROCESSES = multiprocessing.get_context("spawn")
_HUNG_SECONDS = 30


class Member:
    def __init__(self, job: Assignment, services: object) -> None:
        """The worker may call the methods of `services`."""
        self.index = job.index
        ours, theirs = zip(*(PROCESSES.Pipe() for _ in range(3)), strict=True)
        self.process = PROCESSES.Process(target=run_worker, args=(job, *theirs))
        self.process.start()
        for pipe in theirs:
            pipe.close()
        self._control, self._loading = Channel(ours[0], _HUNG_SECONDS), Channel(ours[1])
        answer(ours[2], services)
        self.is_listening = False
        self.metrics: list[Metric] = []
        """As they were last scraped."""
        self.has_loaded = threading.Event()
        threading.Thread(target=self._await_loading, daemon=True).start()

    def _await_loading(self) -> None:
        if self.switch("serving"):
            self.has_loaded.set()

    def control(self, method: str) -> Any:
        return self._call(self._control, method)

    def switch(self, method: str, *arguments: object) -> Any:
        return self._call(self._loading, method, *arguments)

    def _call(self, channel: Channel, method: str, *arguments: object) -> Any:
        """None from a worker that is gone. One that only hangs is killed, and so replaced."""
        with suppress(GoneError):
            return channel.call(method, *arguments)
        self.process.join(1)  # It may be on its way out, with a status of its own.
        self.process.kill()
        return None
