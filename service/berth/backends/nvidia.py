"""Finds NVIDIA's GPUs and libraries, and names what is missing."""

import ctypes
import logging
import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from berth.backends.settings import BackendOptions
from berth.errors import BerthError

logger = logging.getLogger(__name__)

MIN_TENSORRT = 10_14_01
"""The release that onnxruntime-gpu was built against, as `getInferLibVersion` numbers it."""

_INSTALL_TENSORRT = "pip install 'tensorrt~=10.14.1.48'"
_DEVICES = Path("/dev")
_NAME_BYTES = 256


def log_unused_gpu(options: BackendOptions) -> None:
    """Logs how to use a GPU that `auto` leaves idle, since the GPU path is not yet tested."""
    if options.backend != "auto" or options.device is not None:
        return
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # Look for device files, since starting the driver would cost a CPU server time and memory.
    if not is_hidden and any(_DEVICES.glob("nvidia[0-9]*")):
        logger.info(
            "This machine has an NVIDIA GPU, which --backend auto does not use. To try it, add "
            "--backend torch. Berth has not yet been tested on a GPU."
        )


def gpu_name(index: int) -> str:
    """Asks the CUDA driver for a GPU's name. The driver numbers GPUs as the runtimes do."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise BerthError(
            "there is no NVIDIA driver (libcuda.so.1), so no GPU can be used. "
            "In a container, pass one in, as with docker run --gpus all."
        ) from error
    count, device = ctypes.c_int(0), ctypes.c_int(0)
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise BerthError(f"the NVIDIA driver finds no usable GPU (CUDA error {status}).")
    if index >= count.value:
        raise BerthError(f"there is no GPU cuda:{index}. This machine shows {count.value}.")
    name = ctypes.create_string_buffer(_NAME_BYTES)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, _NAME_BYTES, device)
    return name.value.decode()


def tensorrt_version() -> int:
    """The version of the library that ONNX Runtime's provider links. Raises if it is too old."""
    with suppress(ImportError):
        import_module("tensorrt")  # Its wheel keeps the libraries off the path until imported.
    try:
        version = int(ctypes.CDLL("libnvinfer.so.10").getInferLibVersion())
    except OSError as error:
        raise BerthError(
            "TensorRT 10 (libnvinfer.so.10), which ONNX Runtime needs, is not installed: "
            f"{_INSTALL_TENSORRT}"
        ) from error
    if version < MIN_TENSORRT:
        raise BerthError(
            f"TensorRT 10.{version // 100 % 100}.{version % 100} is older than the release that "
            f"ONNX Runtime was built against: {_INSTALL_TENSORRT}"
        )
    return version
