"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from berth.backends import BACKENDS

DEFAULT_REPO = Path("model_repo")

Repo = Annotated[
    Path, typer.Option(envvar="BERTH_REPO", metavar="DIR", help="The model repository.")
]


def setting(name: str, meaning: str, **options: Any) -> Any:
    """A flag that can also be given as a `BERTH_*` variable."""
    variable = f"BERTH_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=meaning, **options)


Backend = Annotated[str, setting("backend", f"{', '.join(BACKENDS)}.")]
Device = Annotated[
    str | None, setting("device", "Default: cpu, or cuda for TensorRT.", metavar="cpu|cuda[:N]")
]
TritonUrl = Annotated[
    str | None, setting("triton-url", "Triton's gRPC, for every replica.", metavar="HOST:PORT")
]
TritonTls = Annotated[bool, setting("triton-tls", "Speak TLS to Triton.")]
TritonCaFile = Annotated[
    Path | None, setting("triton-ca-file", "Speak TLS to Triton, and trust these authorities.")
]
CacheDir = Annotated[
    Path | None,
    setting("cache-dir", "For TensorRT's engines, and sources that predict and evaluate export."),
]
Threads = Annotated[
    int | None, setting("threads", "Cores for inference. Default: the CPU quota.", min=1)
]
MaxBatchSize = Annotated[int, setting("max-batch-size", "Rows in a batch.", min=1)]
MaxBatchTokens = Annotated[
    int | None, setting("max-batch-tokens", "Default: 512 on own cores, else 8192.", min=1)
]
