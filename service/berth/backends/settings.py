"""Which backend runs, and the settings that backends read."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from platformdirs import user_cache_path

from berth.backends import BACKENDS, Registration
from berth.backends.cores import usable_cores
from berth.errors import BerthError
from berth.options import setting

_DEVICE = re.compile(r"cpu|cuda(:[0-9]{1,3})?")


@dataclass(frozen=True)
class BackendOptions:
    """The backend settings that `serve` shares with `predict`, `evaluate` and `berth.load`."""

    backend: Annotated[
        str, setting("Backend", f"The runtime that runs the models: {', '.join(BACKENDS)}.")
    ] = "auto"
    device: Annotated[
        str | None,
        setting(
            "Backend",
            "The device to run on. Default: cpu, or cuda for tensorrt and torch.",
            metavar="cpu|cuda[:N]",
        ),
    ] = None
    threads: Annotated[
        int,
        setting("Backend", "The number of CPU cores for inference. Default: the CPU quota.", min=1),
    ] = field(default_factory=usable_cores)
    max_batch_size: Annotated[
        int | None,
        setting(
            "Backend",
            "The most sequences in a batch. Default: 64 on a CPU, and 256 on a GPU or Triton.",
            min=1,
        ),
    ] = None
    max_batch_tokens: Annotated[
        int | None,
        setting(
            "Backend",
            "The most tokens in a batch. Default: 512 on a CPU, and 8192 on a GPU or Triton.",
            min=1,
        ),
    ] = None
    cache_dir: Annotated[
        Path,
        setting(
            "Backend",
            (
                "The folder for TensorRT's engines, backend timings, and exports that are not"
                " in the repository."
            ),
        ),
    ] = field(default_factory=lambda: user_cache_path("berth"))
    triton_url: Annotated[
        str | None,
        setting(
            "Triton",
            "Triton's gRPC address. Its name may resolve to several replicas.",
            metavar="HOST:PORT",
        ),
    ] = None
    triton_tls: Annotated[bool, setting("Triton", "Connect to Triton with TLS.")] = False
    triton_ca_file: Annotated[
        Path | None,
        setting(
            "Triton", "Connect to Triton with TLS, and trust the CA certificates in this file."
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.device is not None and not _DEVICE.fullmatch(self.device):
            raise BerthError(f"--device must be cpu, cuda or cuda:N, not {self.device!r}.")
        if self.backend not in BACKENDS:
            known = ", ".join(BACKENDS)
            raise BerthError(f"there is no backend {self.backend!r}. Backends: {known}.")
        if not self.backend_class:
            raise BerthError(f"--backend {self.backend} does not take --device {self.device}.")
        for name, other in BACKENDS.items():
            if name != self.backend and any(getattr(self, own) for own in other.settings):
                raise BerthError(f"the --{name} flags need --backend {name}.")

    @property
    def registration(self) -> Registration:
        return BACKENDS[self.backend]

    @property
    def backend_class(self) -> str:
        registration = self.registration
        if self.device is None and not registration.is_for_gpus:
            return registration.remote or registration.cpu or registration.cuda
        return registration.cpu if self.device == "cpu" else registration.cuda

    @property
    def remote(self) -> bool:
        return bool(self.registration.remote)

    @property
    def device_index(self) -> int:
        return int((self.device or "").partition(":")[2] or 0)


@dataclass(frozen=True)
class BackendSettings(BackendOptions):
    triton_batches: Annotated[
        int, setting("Triton", "The most batches in flight to Triton at once.", min=1)
    ] = 8
    request_timeout: Annotated[
        float,
        setting(
            "Limits", "Drop a request that has not finished after this many seconds.", min=0.001
        ),
    ] = 300.0

    @property
    def has_many_models(self) -> bool:
        """Whether to save memory: no threads and no second copy of the weights per model."""
        return False

    @property
    def may_race(self) -> bool:
        """Whether `auto` may time the runtimes. If not, it uses Berth's kernels if they run."""
        return True
