"""How an engine runs. Each field is a flag of `berth serve`."""

from dataclasses import dataclass, field

from berth.backends.cores import usable_cores
from berth.tasks.base import RequestLimits

# One short text cannot keep more cores than this busy.
_MAX_WIDE_THREADS = 8


@dataclass(frozen=True)
class Settings:
    backend: str = "onnxruntime"
    threads: int = field(default_factory=usable_cores)
    max_batch_size: int = 64
    max_batch_tokens: int = 512
    max_queue_wait: float = 30.0
    request_timeout: float = 300.0
    limits: RequestLimits = field(default_factory=RequestLimits)

    @property
    def wide_threads(self) -> int:
        return min(self.threads, _MAX_WIDE_THREADS)
