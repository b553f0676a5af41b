"""Where progress and faults are written."""

import logging


def log_to_terminal() -> None:
    handler = logging.StreamHandler()
    for name, level in (("berth", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(level)
