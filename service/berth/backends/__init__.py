"""The table of backends. A backend's module is imported only when it is chosen."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Registration:
    """Names the `Backend` class, as `module:Class`, for each device that it computes on."""

    cpu: str = ""
    cuda: str = ""
    remote: str = ""
    """In place of both, where another server holds the weights."""
    settings: tuple[str, ...] = ()
    """Those that no other backend takes."""
    extra: str = ""
    """Berth's extra that installs it, which is also the module that it needs."""
    is_for_gpus: bool = False
    """Then it takes the CPU only if `--device` says so."""
    takes_budget: bool = True
    """Whether `Backend.memory_factors` holds for it on the CPU, as --max-memory needs."""


BACKENDS = {
    "auto": Registration(
        cpu="berth.backends.auto:AutoBackend", cuda="berth.backends.gpu:CudaBackend"
    ),
    "native": Registration(cpu="berth.backends.native.backend:NativeBackend"),
    "onnxruntime": Registration(
        cpu="berth.backends.onnx_runtime:CpuBackend", cuda="berth.backends.gpu:CudaBackend"
    ),
    # It starts threads for each model, and takes 3 to 16 times the size of its files.
    "openvino": Registration(
        cpu="berth.backends.openvino:OpenVinoBackend", extra="openvino", takes_budget=False
    ),
    "tensorrt": Registration(cuda="berth.backends.gpu:TensorRtBackend"),
    "torch": Registration(
        cpu="berth.backends.pytorch.backend:TorchBackend",
        cuda="berth.backends.pytorch.backend:TorchCudaBackend",
        extra="torch",
        is_for_gpus=True,
    ),
    "triton": Registration(
        remote="berth.backends.triton:TritonBackend",
        settings=("triton_url", "triton_tls", "triton_ca_file"),
    ),
}
