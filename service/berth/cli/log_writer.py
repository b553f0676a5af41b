"""Writes a server's log from a thread of its own, so that a log that nobody reads stops nothing."""

import logging
import os
import threading

_STANDARD_ERROR = 2
_MAX_WAITING_LINES = 1024
_FLUSH_SECONDS = 1.0


class LogWriter(logging.Handler):
    """Drops the lines that do not fit its queue, and counts them."""

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._lines: list[bytes] = []
        """Those that wait, and those that are being written."""
        self._changed = threading.Condition()
        threading.Thread(target=self._write_lines, name="berth-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        except Exception:  # logging would report it on standard error, which may block.
            line = b""
        with self._changed:
            if line and len(self._lines) < _MAX_WAITING_LINES:
                self._lines.append(line)
                self._changed.notify_all()
            else:
                self.dropped += 1

    def flush(self) -> None:
        """logging calls this at exit, which must not hang either."""
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, _FLUSH_SECONDS)

    def _write_lines(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                lines = self._lines.copy()
            # All in one write: under load, this thread seldom gets the GIL.
            lost = _write(b"".join(lines))
            with self._changed:
                del self._lines[: len(lines)]
                self.dropped += lost
                self._changed.notify_all()


def _write(data: bytes) -> int:
    """Returns the number of lines lost. Not by sys.stderr, whose lock the exit would wait for."""
    try:
        while data:
            data = data[os.write(_STANDARD_ERROR, data) :]
    except OSError:  # The reader has gone, or the disk is full.
        return data.count(b"\n")
    return 0
