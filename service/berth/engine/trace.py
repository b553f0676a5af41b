"""What is learnt about one request as it goes."""

import time
from dataclasses import dataclass, field


@dataclass(slots=True)
class Trace:
    """Times are in seconds."""

    request_id: str = ""
    task: str = ""
    model: str = ""
    version: str = ""
    routing_key: str = ""
    """Keeps a caller on one side of a canary. It is the user's text, so it is never reported."""
    key_name: str = ""
    """Of the API key that it came with."""
    started: float = field(default_factory=time.perf_counter)
    load: float = 0.0
    """Spent waiting for its model to load."""
    tokenize: float = 0.0
    queue: float = 0.0
    """Until its first row ran."""
    inference: float = 0.0
    """From then until its last row was decoded."""
    decoded: float = 0.0
    """When that was, from its start."""

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started
