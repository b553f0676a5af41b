"""Writes captured lines from a thread, so that no request waits for the disk."""

import logging
import math
import threading
import time
from collections import defaultdict

from berth.engine.capture.folder import CaptureFolder
from berth.engine.metrics import Metrics
from berth.repository.layout import Reference

logger = logging.getLogger(__name__)

_MOST_WAITING_BYTES = 32 * 1024 * 1024
_WRITE_EVERY_SECONDS = 0.2
_CLOSE_SECONDS = 2.0
_LOG_EVERY_SECONDS = 60.0


class Writer:
    """Holds the lines that wait for the disk. Those that cannot be written are counted."""

    def __init__(self, folder: CaptureFolder, metrics: Metrics) -> None:
        self._folder, self._count = folder, metrics.count_captured
        self._lines: defaultdict[tuple[Reference, str], list[bytes]] = defaultdict(list)
        self._bytes = 0
        """Of the lines that wait, and of those that are being written."""
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._logged_at = -math.inf
        # A daemon, so that a disk that hangs does not keep the server from stopping.
        self._thread = threading.Thread(target=self._work, name="berth-capture", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    @property
    def is_full(self) -> bool:
        return self._bytes >= _MOST_WAITING_BYTES

    def put(self, model: Reference, task: str, line: bytes) -> None:
        if len(line) > self._folder.file_bytes:
            self.drop(model, 1, "a line is too long for a file. Raise --capture-max-size")
            return
        with self._lock:
            self._lines[model, task].append(line)
            self._bytes += len(line)

    def drop(self, model: Reference, inputs: int, cause: str) -> None:
        self._count(model, "dropped", inputs)
        if (now := time.monotonic()) - self._logged_at > _LOG_EVERY_SECONDS:
            self._logged_at = now
            logger.error("Inputs are not being captured in %s: %s.", self._folder.root, cause)

    def _work(self) -> None:
        is_closing = False
        while not is_closing:
            is_closing = self._closing.wait(_WRITE_EVERY_SECONDS)
            with self._lock:
                taken, self._lines = self._lines, defaultdict(list)
            while taken:
                (model, task), lines = taken.popitem()
                self._write(model, task, lines)

    def _write(self, model: Reference, task: str, lines: list[bytes]) -> None:
        data, written = b"".join(lines), 0
        try:
            for count in self._folder.append(model.name, task, data):
                written += count
        except OSError as error:
            self.drop(model, len(lines) - written, error.strerror or type(error).__name__)
        with self._lock:
            self._bytes -= len(data)
        self._count(model, "written", written)
        self._count(model, "dropped", 0)  # `rate()` would miss the first value of a series.
