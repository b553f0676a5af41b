"""Builds the CPU kernels. If that cannot be done, Berth installs without them."""

import os
import platform
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

SOURCES = "service/berth/backends/native/csrc"
# For development and for the image: a failed build is then an error, and so is a warning.
REQUIRED = bool(os.environ.get("BERTH_REQUIRE_KERNELS"))
# With no fused multiply-add but those written, every copy of a loop rounds alike.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"]
if platform.system() == "Darwin":
    FLAGS += ["-mmacosx-version-min=11.0"]  # pybind11 asks for 10.14, which lacks aligned_alloc.
elif platform.machine() == "aarch64":
    # Each kernel names its own target, and GCC cannot inline from a newer one that CFLAGS name.
    FLAGS += ["-march=armv8-a", "-mcpu=generic"]

kernels = Pybind11Extension(
    "berth.backends.native._core",
    sorted(glob(f"{SOURCES}/**/*.cpp", recursive=True)),
    depends=glob(f"{SOURCES}/**/*.h", recursive=True),
    cxx_std=20,
    extra_compile_args=[*FLAGS, "-Werror"] if REQUIRED else FLAGS,
    optional=not REQUIRED,
)
ParallelCompile(max=8).install()
setup(ext_modules=[kernels] if platform.machine() in ("x86_64", "aarch64", "arm64") else [])
