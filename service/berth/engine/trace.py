"""The identity and timings that are recorded for one request."""

import time
from dataclasses import dataclass, field


@dataclass(slots=True)
class Trace:
    """A request's identity and the time of each stage, in seconds, for metrics, logs and spans."""

    request_id: str = ""
    task: str = ""
    model: str = ""
    version: str = ""
    routing_key: str = ""
    """The user's text that keeps a caller on one side of a canary. It is never reported."""
    key_name: str = ""
    """The name of the request's API key."""
    started: float = field(default_factory=time.perf_counter)
    load: float = 0.0
    """The wait for the model to load."""
    tokenize: float = 0.0
    queue: float = 0.0
    """The wait until its first sequence ran."""
    inference: float = 0.0
    """The time from then until its last sequence was decoded."""
    decoded: float = 0.0
    """The time from its start until its last sequence was decoded."""

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    def take_stages(self, group: "Trace") -> None:
        """Copies the stages of the group in which this request ran."""
        self.tokenize, self.queue, self.inference = group.tokenize, group.queue, group.inference
        self.decoded = group.decoded + group.started - self.started
