"""Where progress and errors are written."""

import logging
import os
import sys
from enum import StrEnum

from pythonjsonlogger.json import JsonFormatter

from berth.cli.log_writer import LogWriter

_VARIABLE = "BERTH_LOG_FORMAT"


class LogFormat(StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSON = "json"


class _Readable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", "")
        return super().formatMessage(record) + (f" [{request_id}]" if request_id else "")


def log_to_terminal() -> None:
    """Bare messages, unless this process is part of a server that logs in JSON."""
    handler = logging.StreamHandler()
    if os.environ.get(_VARIABLE) == LogFormat.JSON:
        handler.setFormatter(_json())
    logger = logging.getLogger("berth")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


def log_as_a_server(wanted: LogFormat, *, access: bool) -> LogWriter:
    if wanted == LogFormat.AUTO:
        wanted = LogFormat.TEXT if sys.stderr.isatty() else LogFormat.JSON
    os.environ[_VARIABLE] = wanted  # For the exports that it starts.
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
