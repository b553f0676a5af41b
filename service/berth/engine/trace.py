"""What is learnt about one request as it goes."""

import time
from dataclasses import dataclass, field


@dataclass(slots=True)
class Trace:
    """Times are in seconds. Nothing here is a user's text."""

    request_id: str = ""
    task: str = ""
    model: str = ""
    started: float = field(default_factory=time.perf_counter)
    tokenize: float = 0.0
    queue: float = 0.0
    """Until its first row ran."""
    inference: float = 0.0
    """From then until its last row was decoded."""

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started
