"""The table of backends. Each is imported only when it is chosen."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from berth.backends.base import Backend
from berth.engine.settings import Settings
from berth.errors import BerthError
from berth.repository.layout import GRAPH_FILE

OpenBackend = Callable[[Path], Backend]


def _onnx_runtime(settings: Settings) -> OpenBackend:
    from berth.backends.onnx_runtime import OnnxRuntime

    return lambda folder: OnnxRuntime(folder / GRAPH_FILE, settings.wide_threads)


def _openvino(settings: Settings) -> OpenBackend:
    if find_spec("openvino") is None:
        raise BerthError("--backend openvino needs its extra: pip install '.[openvino]'")
    from berth.backends.openvino import OpenVino

    return lambda folder: OpenVino(folder / GRAPH_FILE, settings.threads, settings.wide_threads)


RUNTIMES = {"onnxruntime": _onnx_runtime, "openvino": _openvino}


def start_runtime(settings: Settings) -> OpenBackend:
    if settings.backend not in RUNTIMES:
        raise BerthError(
            f"there is no backend {settings.backend!r}. Backends: {', '.join(RUNTIMES)}."
        )
    return RUNTIMES[settings.backend](settings)
