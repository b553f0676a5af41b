"""ONNX Runtime on an NVIDIA GPU, through its CUDA and TensorRT providers."""

import hashlib
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.datasets import get_example

from berth.backends.base import Backend, Feeds, Floats, Session, Version
from berth.backends.nvidia import gpu_name, tensorrt_version
from berth.backends.onnx_graph import OnnxGraph
from berth.backends.onnx_runtime import create_session
from berth.backends.padded import GraphRunner, PaddedSession
from berth.backends.profiles import Profile, shape_profiles
from berth.backends.settings import BackendSettings
from berth.errors import BerthError, first_line, flag_of
from berth.repository.layout import Reference
from berth.repository.manifest import Manifest
from berth.repository.triton_config import (
    CUDA_OPTIONS,
    GPU_BATCH_ROWS,
    GPU_BATCH_TOKENS,
    profile_rows,
)

CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"

Providers = list[tuple[str, dict[str, Any]]]


class CudaBackend(Backend):
    batch_rows, batch_tokens, runs_int8 = GPU_BATCH_ROWS, GPU_BATCH_TOKENS, False
    name, provider = "onnxruntime", CUDA

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self.slots, self.intra_op_threads = 2, 1  # One batch is prepared while another runs.
        self.device = settings.device_index
        check_built_with(self.provider)
        self.find_libraries()
        check_loads(self.provider, self.device)

    def open(self, version: Version) -> Session:
        check_runs_on_gpu(version.manifest)
        providers = self.providers(version)
        runner = GpuRunner(OnnxGraph(version.contents), providers)
        session = PaddedSession(runner, version.manifest, version.tensorizer)
        session.backend = self.name
        return session

    def find_libraries(self) -> None:
        self.gpu = gpu_name(self.device)

    def providers(self, version: Version) -> Providers:
        return cuda_providers(self.device)


class TensorRtBackend(CudaBackend):
    name, provider = "tensorrt", TENSORRT

    def find_libraries(self) -> None:
        self.gpu, self.tensorrt = gpu_name(self.device), tensorrt_version()

    def open(self, version: Version) -> Session:
        session = super().open(version)
        session.max_rows = self._max_rows(version.manifest)
        return session

    def _max_rows(self, manifest: Manifest) -> int:
        return profile_rows(manifest, self.max_batch_size, self.max_batch_tokens)

    def providers(self, version: Version) -> Providers:
        manifest = version.manifest
        check_padded(version.reference, manifest)
        profiles = shape_profiles(manifest, self._max_rows(manifest), version.max_masks)
        key = engine_cache_key(manifest, profiles, self.gpu, self.tensorrt)
        cache = self.settings.cache_dir / "tensorrt" / key
        cache.mkdir(parents=True, exist_ok=True)
        return tensorrt_providers(manifest, profiles, self.device, cache)


class GpuRunner(GraphRunner):
    def __init__(self, graph: OnnxGraph | Path, providers: Providers) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False
        # If a provider cannot load, ONNX Runtime silently falls back to the CPU.
        self._session = create_session(graph, options, providers)
        for name, _ in providers:
            if name not in self._session.get_providers():
                raise BerthError(f"ONNX Runtime could not load {name}")

    def run(self, feeds: Feeds, *, intra_op: bool = False) -> Floats:
        output: Floats = self._session.run(None, feeds)[0]
        return output


def check_built_with(provider: str) -> None:
    if provider not in ort.get_available_providers():
        raise BerthError(
            "this ONNX Runtime has no GPU support. Replace it: pip uninstall onnxruntime, "
            "then pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )


def check_loads(provider: str, device: int) -> None:
    """Raises unless the provider loads, and can launch a kernel on this GPU."""
    # TF32 would cost an fp32 model three digits. TensorRT's provider has no option against it.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    ort.preload_dlls()
    example = Path(get_example("sigmoid.onnx"))
    feeds: dict[str, Any] = {"x": np.zeros((3, 4, 5), np.float32)}
    try:
        GpuRunner(example, [(provider, {"device_id": device})]).run(feeds)
    except Exception as error:
        raise BerthError(
            f"{provider} cannot start ({first_line(error)}). It needs CUDA {ort.cuda_version}, "
            "cuDNN 9 and a GPU that they support: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        ) from error


def check_runs_on_gpu(manifest: Manifest) -> None:
    if manifest.precision == "int8":
        raise BerthError("int8 is for CPUs only. For a GPU, export it with --precision fp16.")


def check_padded(reference: Reference, manifest: Manifest) -> None:
    if any(isinstance(axis, int) for spec in manifest.inputs for axis in spec.shape):
        raise BerthError("--backend tensorrt takes no graph of a fixed size. Use --device cuda.")
    if manifest.layout != "padded":
        command = ["berth", "export", *_export_arguments(manifest), "--target", "tensorrt"]
        command += ["--name", f"{reference.name}-tensorrt"]
        raise BerthError(f"TensorRT needs the padded graph. Export it: {shlex.join(command)}")


def _export_arguments(manifest: Manifest) -> list[str]:
    """The `berth export` arguments that reproduce this model."""
    source = manifest.source
    local = source.revision.startswith("sha256:")
    arguments = [source.id if local else f"{source.id}@{source.revision}"]
    for name, value in manifest.settings.items():
        if name != "validation_file":  # Only its digest is kept.
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            arguments += [flag_of(name), *([] if value is True else [text])]
    return arguments


def cuda_providers(device: int) -> Providers:
    return [(CUDA, {"device_id": device, **CUDA_OPTIONS})]


def tensorrt_providers(
    manifest: Manifest, profiles: Mapping[str, Profile], device: int, cache: Path
) -> Providers:
    def shapes(which: str) -> str:
        return ",".join(
            f"{name}:{'x'.join(map(str, getattr(profile, which)))}"
            for name, profile in profiles.items()
        )

    half = manifest.precision == "fp16"
    options = {
        "device_id": device,
        "trt_profile_min_shapes": shapes("min"),
        "trt_profile_opt_shapes": shapes("opt"),
        "trt_profile_max_shapes": shapes("max"),
        "trt_fp16_enable": half,
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(cache),
    }
    return [(TENSORRT, options), *cuda_providers(device)]


def engine_cache_key(
    manifest: Manifest, profiles: Mapping[str, Profile], gpu: str, tensorrt: int
) -> str:
    """The cache key of a TensorRT engine.

    Without it, ONNX Runtime would reuse an engine after the weights or its own version changed.
    """
    parts = (manifest.checksums, manifest.precision, profiles, gpu, tensorrt, ort.__version__)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
