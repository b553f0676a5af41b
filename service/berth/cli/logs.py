"""Where progress and errors are written."""

import logging
import os
import sys
import threading
from enum import StrEnum

from pythonjsonlogger.json import JsonFormatter

_VARIABLE = "BERTH_LOG_FORMAT"
_STANDARD_ERROR = 2
_MAX_WAITING_LINES = 1024
_FLUSH_SECONDS = 1.0


class LogFormat(StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSON = "json"


class _Readable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", "")
        return super().formatMessage(record) + (f" [{request_id}]" if request_id else "")


class LogWriter(logging.Handler):
    """Writes a server's log from a thread, so that a blocked log cannot stall the server.

    It drops the lines that do not fit its queue, and counts them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0
        self._lines: list[bytes] = []
        """The lines that are queued or being written."""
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
        """Waits briefly for the queue to empty. logging calls this at exit, which must not hang."""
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
    """Writes to standard error, and returns the number of lines lost.

    It bypasses `sys.stderr`, because the process would wait for that object's lock at exit.
    """
    try:
        while data:
            data = data[os.write(_STANDARD_ERROR, data) :]
    except OSError:  # The reader has gone, or the disk is full.
        return data.count(b"\n")
    return 0


def log_to_terminal() -> None:
    """Logs bare messages, or JSON if this process is part of a server that logs in JSON."""
    handler = logging.StreamHandler()
    if os.environ.get(_VARIABLE) == LogFormat.JSON:
        handler.setFormatter(_json())
    logger = logging.getLogger("berth")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


def log_as_a_server(wanted: LogFormat, *, access: bool) -> LogWriter:
    if wanted == LogFormat.AUTO:
        wanted = LogFormat.TEXT if sys.stderr.isatty() else LogFormat.JSON
    os.environ[_VARIABLE] = wanted  # Inherited by the exports that the server starts.
    # gRPC's core writes to standard error itself, for each failed TLS handshake, and would block.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    readable = _Readable("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")
    writer = LogWriter()
    writer.setFormatter(_json() if wanted == LogFormat.JSON else readable)
    # At the root, so that no library's logger writes to standard error by itself.
    logging.getLogger().handlers, logging.getLogger("berth").handlers = [writer], []
    logging.getLogger("berth").setLevel(logging.INFO)
    logging.captureWarnings(True)
    logging.getLogger("berth.access").setLevel(logging.DEBUG if access else logging.INFO)
    return writer


def _json() -> logging.Formatter:
    names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
    return JsonFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time")
