"""The engine's settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import ByteSize, TypeAdapter

from berth.backends.settings import BackendSettings
from berth.errors import BerthError, clip, flag_of
from berth.options import setting
from berth.registry.routes import Policy
from berth.repository.layout import Reference
from berth.tasks.limits import RequestLimits

# Kubernetes leaves out the B. pydantic would also take bits, and text that follows.
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)? ?(?:[KMGT]i?)?)B?", re.IGNORECASE)
_LEAST_CAPTURE_BYTES = 1_000_000


@dataclass(frozen=True)
class Settings(BackendSettings):
    poll_interval: Annotated[
        float,
        setting(
            "Options",
            (
                "Seconds between checks of the repository for new versions. With 0, the "
                "server does not check."
            ),
            min=0,
        ),
    ] = 2.0
    max_queue_wait: Annotated[
        float,
        setting(
            "Limits",
            "Refuse a request with 429 if it would wait longer than this, in seconds.",
            min=0,
        ),
    ] = 30.0
    max_memory: Annotated[
        str | None,
        setting(
            "Options",
            "A memory budget. Models then load on first use, and are evicted to stay within it.",
            metavar="2GB",
        ),
    ] = None
    capture: Annotated[
        str | None,
        setting(
            "Capture", "Write inputs and results to this folder, as JSON Lines.", metavar="DIR"
        ),
    ] = None
    capture_share: Annotated[
        float,
        setting(
            "Capture",
            "The share of inputs to capture, from 0 to 1. An input is always captured if its "
            "result is unsure, or if a shadow disagrees.",
            metavar="X",
        ),
    ] = 1.0
    capture_max_size: Annotated[
        str,
        setting(
            "Capture",
            (
                "The most that the capture folder may hold. The oldest files are deleted to "
                "make room."
            ),
            metavar="SIZE",
        ),
    ] = "1GB"
    limits: RequestLimits = field(default_factory=RequestLimits)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_capture()
        if self.max_memory is not None and not self.memory_budget:
            raise BerthError(
                f"--max-memory must be a size such as 2GB or 512MiB, not {clip(self.max_memory)!r}."
            )
        if self.max_memory and self.backend_class != self.registration.cpu:
            holder = f"--backend {self.backend}" if self.remote else "a GPU"
            raise BerthError(
                f"--max-memory counts this process's memory, and {holder} holds the weights "
                "elsewhere. Leave it out."
            )
        if self.max_memory and not self.registration.takes_budget:
            raise BerthError(
                f"--max-memory cannot tell how much memory --backend {self.backend} will use. "
                "Use --backend auto."
            )

    def _check_capture(self) -> None:
        if self.capture is not None and not self.capture.strip():
            raise BerthError("--capture is empty. Give a folder, or leave out the flag.")
        if not 0 <= self.capture_share <= 1:
            raise BerthError(f"--capture-share must be from 0 to 1, not {self.capture_share:g}.")
        if self.capture_bytes < _LEAST_CAPTURE_BYTES:
            raise BerthError(
                "--capture-max-size must be a size of 1MB or more, such as 2GB or 512MiB, "
                f"not {clip(self.capture_max_size)!r}."
            )
        for name in ("capture_share", "capture_max_size"):
            if not self.capture and getattr(self, name) != getattr(Settings, name):
                raise BerthError(f"{flag_of(name)} needs --capture, which names the folder.")

    @property
    def capture_bytes(self) -> int:
        return _bytes_in(self.capture_max_size)

    @property
    def memory_budget(self) -> int:
        """`--max-memory` in bytes, or 0 without it."""
        return _bytes_in(self.max_memory or "")

    @property
    def has_many_models(self) -> bool:
        return bool(self.max_memory)

    def registry_policy(
        self, wanted: Sequence[Reference], *, workers: int = 1, trials: bool = True
    ) -> Policy:
        # Always poll with Triton, since polls also retry loads until Triton is available.
        interval = self.poll_interval or (Settings.poll_interval if self.remote else 0)
        budget = -(-self.memory_budget // workers)
        return Policy(tuple(wanted), interval, budget, self.remote, trials)


def _bytes_in(text: str) -> int:
    """The bytes in a size such as 2GB, or 0 for any other text."""
    if not (size := _SIZE.fullmatch(text)):
        return 0
    return int(TypeAdapter(ByteSize).validate_python(f"{size[1]}B"))
