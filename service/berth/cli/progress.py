"""Reports progress on standard error while a command works through a file."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import typer
from tqdm import tqdm

from berth.cli.terminal import printable

logger = logging.getLogger(__name__)

SOME_ROWS_FAILED = 3
_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Counts rows. A terminal gets a bar, and a log gets a line every few seconds."""

    def __init__(self, source: str, bar: "tqdm[Any]", total: Callable[[], int | None]) -> None:
        self._source, self._bar, self._total = source, bar, total
        self._is_logged = not sys.stderr.isatty()
        self.rows = self.failed = self.truncated = 0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Restarts the rate measurement, to leave out the rows that an earlier run answered."""
        self._started = self._logged = time.monotonic()
        self._rows_before = self.rows

    def note(self, fault: str | None = None, truncated: bool = False) -> None:
        self.rows += 1
        self.truncated += truncated
        self._bar.update()
        if fault:
            self.failed += 1
            self._bar.write(printable(f"{self._source}, {fault}"), sys.stderr)
        if self._is_logged and time.monotonic() - self._logged >= _SECONDS_BETWEEN_LINES:
            self._log()

    def conclude(self) -> None:
        conclude(self.rows, self.failed, self.truncated)

    def _log(self) -> None:
        rate = (self.rows - self._rows_before) / (time.monotonic() - self._started)
        line = f"{self.rows} rows, {rate:.1f} a second"
        if total := self._total():
            left = timedelta(seconds=round(max(0, total - self.rows) / rate))
            line = f"{self.rows} of {total} rows, {rate:.1f} a second, {left} left"
        logger.info("%s: %s", printable(self._source), line)
        self._logged = time.monotonic()


def conclude(rows: int, failed: int, truncated: int) -> None:
    """Reports how many rows were truncated or failed. Exits with status 3 if any failed."""
    if truncated:
        typer.echo(
            f"{truncated} of {rows} rows were too long for the model, and were truncated.", err=True
        )
    if failed:
        typer.echo(f"{failed} of {rows} rows failed.", err=True)
        raise typer.Exit(SOME_ROWS_FAILED)


@contextmanager
def showing_progress(
    source: str, to_count: Iterable[object] | None, bar: bool = True
) -> Iterator[Progress]:
    """Yields a `Progress`. `to_count` reads the rows again, and is used only to show a total."""
    shown = bar and sys.stderr.isatty()
    total = cache(lambda: None if to_count is None else _count(to_count))
    with tqdm(
        total=total() if shown else None, unit=" rows", disable=not shown, leave=False, smoothing=0
    ) as drawn:
        yield Progress(source, drawn, total)


def _count(rows: Iterable[object]) -> int:
    if isinstance(rows, Sized):
        return len(rows)
    with quietly():
        return sum(1 for _ in rows)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences warnings during an extra pass over a file, since the main pass repeats them."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
