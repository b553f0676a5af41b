"""How an engine runs."""

from dataclasses import dataclass, field
from typing import Annotated

from berth.backends.settings import BackendSettings
from berth.options import Option
from berth.tasks.base import RequestLimits


@dataclass(frozen=True)
class Settings(BackendSettings):
    poll_interval: Annotated[
        float, Option("Options", "Seconds between polls for new versions; 0 for none.", min=0)
    ] = 2.0
    max_queue_wait: Annotated[
        float, Option("Limits", "Seconds of expected wait past which to refuse.", min=0)
    ] = 30.0
    limits: RequestLimits = field(default_factory=RequestLimits)

    @property
    def seconds_between_polls(self) -> float:
        """Behind Triton, polling is also how models load once it is there."""
        return self.poll_interval or (Settings.poll_interval if self.remote else 0)
