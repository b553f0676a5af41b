"""The table of backends. A backend's module is imported only when it is chosen."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Registration:
    """Names the `Backend` class, as `module:Class`, for each device that it computes on."""

    cpu: str = ""
    cuda: str = ""
    remote: str = ""
    """Replaces `cpu` and `cuda` for a backend whose weights are on another server."""
    settings: tuple[str, ...] = ()
    """The settings that only this backend takes."""
    extra: str = ""
    """The pip extra that installs the backend. The module that it needs has the same name."""
    is_for_gpus: bool = False
    """If set, the backend defaults to a GPU, and runs on the CPU only with `--device cpu`."""
    takes_budget: bool = True
    """Whether --max-memory works: `Backend.memory_factors` must be accurate on the CPU."""


BACKENDS = {
    "auto": Registration(
        cpu="berth.backends.auto:AutoBackend", cuda="berth.backends.gpu:CudaBackend"
    ),
    "native": Registration(cpu="berth.backends.native.backend:NativeBackend"),
    "onnxruntime": Registration(
        cpu="berth.backends.onnx_runtime:CpuBackend", cuda="berth.backends.gpu:CudaBackend"
    ),
    # OpenVINO starts threads for each model, and uses 3 to 16 times the model's size on disk.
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
