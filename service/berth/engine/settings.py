"""How an engine runs. Each field is a flag of `berth serve`."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path

from berth.backends.cores import usable_cores
from berth.errors import BerthError
from berth.tasks.base import RequestLimits

# One short text cannot keep more cores than this busy.
_MAX_WIDE_THREADS = 8
# On a core, a larger batch is no faster per token, and only makes its neighbours wait.
_CPU_BATCH_TOKENS = 512
_GPU_BATCH_TOKENS = 8192

_DEVICE = re.compile(r"cpu|cuda(:[0-9]{1,3})?")


@dataclass(frozen=True)
class Settings:
    backend: str = "onnxruntime"
    device: str | None = None
    threads: int = field(default_factory=usable_cores)
    triton_url: str | None = None
    triton_tls: bool = False
    triton_ca_file: Path | None = None
    triton_batches: int = 8
    cache_dir: Path = field(default_factory=lambda: user_cache_path("berth"))
    poll_interval: float = 2.0
    max_batch_size: int = 64
    max_batch_tokens: int | None = None
    max_queue_wait: float = 30.0
    request_timeout: float = 300.0
    limits: RequestLimits = field(default_factory=RequestLimits)

    def __post_init__(self) -> None:
        if self.device is not None:
            if not _DEVICE.fullmatch(self.device):
                raise BerthError(f"--device must be cpu, cuda or cuda:N, not {self.device!r}.")
            own = {"onnxruntime": self.device, "openvino": "cpu", "tensorrt": "cuda"}.get(
                self.backend
            )
            if not (own and self.device.startswith(own)):
                raise BerthError(f"--backend {self.backend} does not take --device {self.device}.")
        if self.backend != "triton" and (self.triton_url or self.triton_tls or self.triton_ca_file):
            raise BerthError("the --triton flags need --backend triton.")

    @property
    def gpu(self) -> int | None:
        device = self.device or ("cuda" if self.backend == "tensorrt" else "cpu")
        return None if device == "cpu" else int(device.partition(":")[2] or 0)

    @property
    def slots(self) -> int:
        """How many batches run at once. A GPU gets two, so that one is always prepared."""
        if self.backend == "triton":
            return self.triton_batches
        return self.threads if self._on_own_cores else 2

    @property
    def wide_threads(self) -> int:
        return min(self.threads, _MAX_WIDE_THREADS) if self._on_own_cores else 1

    @property
    def batch_tokens(self) -> int:
        return self.max_batch_tokens or (
            _CPU_BATCH_TOKENS if self._on_own_cores else _GPU_BATCH_TOKENS
        )

    @property
    def _on_own_cores(self) -> bool:
        return self.gpu is None and self.backend != "triton"
