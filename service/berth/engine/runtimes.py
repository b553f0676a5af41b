"""The table of backends. Each is imported only when it is chosen, and fails at once if it must."""

from collections.abc import Callable
from dataclasses import dataclass

from berth.backends.base import Backend
from berth.backends.nvidia import gpu_name, tensorrt_version
from berth.backends.profiles import shape_profiles
from berth.engine.probes import replay_probes
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.extras import is_installed, missing_extra
from berth.repository.contents import Contents
from berth.repository.layout import Reference
from berth.repository.manifest import Manifest


@dataclass(frozen=True)
class Runtime:
    open: Callable[[Reference, Contents, Manifest], Backend]
    """Takes a version, its verified files and its manifest."""
    remote: bool = False
    """Whether another server holds the weights."""
    close: Callable[[], None] = lambda: None


def _onnx_runtime(settings: Settings) -> Runtime:
    if settings.gpu is not None:
        return _cuda(settings.gpu)
    from berth.backends.onnx_graph import OnnxGraph
    from berth.backends.onnx_runtime import OnnxRuntime

    return Runtime(lambda _, files, __: OnnxRuntime(OnnxGraph(files), settings.wide_threads))


def _cuda(device: int) -> Runtime:
    from berth.backends import gpu
    from berth.backends.onnx_graph import OnnxGraph

    gpu.check_built_with(gpu.CUDA)
    gpu_name(device)
    gpu.check_loads(gpu.CUDA, device)

    def open_model(_: Reference, files: Contents, manifest: Manifest) -> Backend:
        gpu.check_runs_on_gpu(manifest)
        return gpu.GpuSession(OnnxGraph(files), gpu.cuda_providers(device))

    return Runtime(open_model)


def _tensorrt(settings: Settings) -> Runtime:
    from berth.backends import gpu
    from berth.backends.onnx_graph import OnnxGraph

    device = settings.gpu or 0
    gpu.check_built_with(gpu.TENSORRT)
    name, version = gpu_name(device), tensorrt_version()
    gpu.check_loads(gpu.TENSORRT, device)

    def open_model(reference: Reference, files: Contents, manifest: Manifest) -> Backend:
        gpu.check_runs_on_gpu(manifest)
        gpu.check_padded(reference, manifest)
        profiles = shape_profiles(manifest, settings.max_batch_size, settings.limits.max_masks)
        cache = (
            settings.cache_dir
            / "tensorrt"
            / gpu.engine_cache_key(manifest, profiles, name, version)
        )
        cache.mkdir(parents=True, exist_ok=True)
        return gpu.GpuSession(
            OnnxGraph(files), gpu.tensorrt_providers(manifest, profiles, device, cache)
        )

    return Runtime(open_model)


def _openvino(settings: Settings) -> Runtime:
    if not is_installed("openvino"):
        raise missing_extra("openvino", "--backend is openvino")
    from berth.backends.onnx_graph import OnnxGraph
    from berth.backends.openvino import OpenVino

    return Runtime(
        lambda _, files, __: OpenVino(OnnxGraph(files), settings.threads, settings.wide_threads)
    )


def _triton(settings: Settings) -> Runtime:
    from berth.backends.triton import TritonModel
    from berth.backends.triton_pool import TritonPool
    from berth.backends.triton_verified import VerifiedTritonModel

    if not settings.triton_url:
        raise BerthError("--backend triton needs --triton-url HOST:PORT.")
    pool = TritonPool(settings.triton_url, tls=settings.triton_tls, ca_file=settings.triton_ca_file)

    def open_model(reference: Reference, _: Contents, manifest: Manifest) -> Backend:
        return VerifiedTritonModel(
            pool,
            reference,
            lambda replicas: TritonModel(replicas, reference, manifest, settings.request_timeout),
            lambda backend: replay_probes(backend, manifest),
        )

    return Runtime(open_model, remote=True, close=pool.close)


RUNTIMES = {
    "onnxruntime": _onnx_runtime,
    "openvino": _openvino,
    "tensorrt": _tensorrt,
    "triton": _triton,
}


def start_runtime(settings: Settings) -> Runtime:
    if settings.backend not in RUNTIMES:
        raise BerthError(
            f"there is no backend {settings.backend!r}. Backends: {', '.join(RUNTIMES)}."
        )
    return RUNTIMES[settings.backend](settings)
