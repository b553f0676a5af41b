"""Chooses the inputs to capture, and makes their lines after the reply has gone."""

import asyncio
import math
import time
from collections import deque
from pathlib import Path
from random import random
from typing import NamedTuple

from berth.engine.capture.folder import CaptureFolder
from berth.engine.capture.records import Exchange
from berth.engine.capture.writer import Writer
from berth.engine.metrics import Metrics
from berth.engine.settings import Settings
from berth.engine.shadow import Differences

_MOST_WAITING_BYTES = 32 * 1024 * 1024
_BYTES_PER_REQUEST = 2048
_DELAY_SECONDS = 0.002
_TURN_SECONDS = 0.0005


class _Waiting(NamedTuple):
    exchange: Exchange
    held_bytes: int
    chosen: deque[tuple[int, bool]]
    """The index of each input to write, and whether it is in the random sample."""


class Recorder:
    """Makes lines on the event loop, in short turns. A thread would hold the GIL for longer."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._share = settings.capture_share
        folder = CaptureFolder(Path(settings.capture or ""), settings.capture_bytes)
        self._writer = Writer(folder, metrics)
        self._waiting: deque[_Waiting] = deque()
        self._waiting_bytes = 0
        self._scheduled_on: asyncio.AbstractEventLoop | None = None

    def close(self) -> None:
        self._make_lines(math.inf)
        self._writer.close()

    def offer(self, exchange: Exchange, differences: Differences | None) -> None:
        """Captures a request's share of inputs, and those with an unsure or a disputed result."""
        exchange.differences = differences
        chosen = deque(
            (index, is_sampled)
            for index in filter(exchange.has_text, range(len(exchange.results)))
            if (is_sampled := random() < self._share)
            or exchange.is_unsure(index)
            or exchange.shadow_differs(index)
        )
        if not chosen:
            return
        if self._waiting_bytes >= _MOST_WAITING_BYTES:
            self._writer.drop(exchange.model, len(chosen), "they come too fast to be written")
            return
        held_bytes = _BYTES_PER_REQUEST + exchange.held_bytes()
        self._waiting.append(_Waiting(exchange, held_bytes, chosen))
        self._waiting_bytes += held_bytes
        if (loop := asyncio.get_running_loop()) is not self._scheduled_on:
            self._scheduled_on = loop
            loop.call_later(_DELAY_SECONDS, self._take_turn, loop)

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._make_lines(time.perf_counter() + _TURN_SECONDS)
        if self._waiting:
            loop.call_soon(self._take_turn, loop)
        else:
            self._scheduled_on = None

    def _make_lines(self, deadline: float) -> None:
        while self._waiting and time.perf_counter() < deadline:
            exchange, held_bytes, chosen = self._waiting[0]
            index, is_sampled = chosen.popleft()
            if not chosen:
                self._waiting.popleft()
                self._waiting_bytes -= held_bytes
            if self._writer.is_full:
                self._writer.drop(exchange.model, 1, "the disk does not keep up")
                continue
            try:
                line = exchange.line(index, is_sampled=is_sampled)
            except Exception as error:  # Its message might hold a user's text.
                self._writer.drop(exchange.model, 1, f"a line raised {type(error).__name__}")
            else:
                self._writer.put(exchange.model, exchange.task.name, line)
