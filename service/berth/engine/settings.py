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
