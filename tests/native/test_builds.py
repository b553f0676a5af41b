"""The core in other builds: under sanitizers, with each instruction set emulated, and for Arm."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
import pytest

PROJECT = Path(__file__).parents[2]
SOURCES = PROJECT / "service/berth/backends/native/csrc"
COMPILE = ["g++", "-std=c++20", "-O1", "-g1", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off"]
KERNEL_TESTS = [f"tests/native/test_{name}.py" for name in ("matmul", "operations", "plans")]
# Without tests/conftest.py, and so without torch.
PYTEST = ["-m", "pytest", "--quiet", "--noconftest", "--capture=sys", "-p", "no:cacheprovider"]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="they are built on x86-64")


def needs(is_present, package):
    return pytest.mark.skipif(not (is_present or os.environ.get("CI")), reason=f"needs {package}")


def output_of(*command, **variables):
    done = subprocess.run(
        command, cwd=PROJECT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout.strip()


def build_package(folder, command, level):
    """A copy of the package in `folder`, with a core that `command` has compiled."""
    shutil.copytree(PROJECT / "service/berth", folder / "berth", ignore=lambda *_: ["__pycache__"])
    for module in folder.glob("berth/backends/native/_core.*.so"):
        module.unlink()
    command = [*command, "-fPIC", "-isystem", pybind11.get_include()]

    def compiled(source):
        target = folder / f"{source.stem}.o"
        # The binding's templates take longest to optimize, and run once in a batch.
        output_of(*command, "-O0" if source.stem == "module" else level, "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor(2) as compilers:
        objects = list(compilers.map(compiled, SOURCES.rglob("*.cpp")))
    output_of(*command, "-shared", *objects, "-o", folder / "berth/backends/native/_core.so")


@needs(Path("/usr/include/simde").is_dir(), "libsimde-dev")
def test_every_instruction_set_emulated_under_address_and_undefined_sanitizers(tmp_path):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wno-psabi"]
    flags += ["-DBERTH_EMULATE", "-mavx2", "-mfma", "-mf16c"]
    build_package(tmp_path, [*COMPILE, *flags, "-isystem", sysconfig.get_path("include")], "-O1")

    # Python is not built with the sanitizer, which must come first and must see C++'s throws.
    libraries = [
        output_of("g++", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")
    ]
    printed = output_of(
        *[sys.executable, *PYTEST, "--verbose", "--verbose", *KERNEL_TESTS],
        PYTHONPATH=str(tmp_path),
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",
    )
    for name in ("avx2", "avx2_vnni", "avx512", "avx512_vnni"):
        assert f"test_int8[{name}] PASSED" in printed


def test_the_pool_under_thread_sanitizer(tmp_path):
    program, sources = tmp_path / "races", [SOURCES / "pool.cpp", "tests/native/pool_races.cpp"]
    output_of(*COMPILE, "-fsanitize=thread", "-I", SOURCES, *sources, "-o", program)
    assert output_of(program) == "6000 right"


@needs(shutil.which("qemu-x86_64"), "qemu-user")
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("Haswell", "['avx2'] [[40.0]]"), ("Nehalem", "they need AVX2, which this CPU lacks")],
)
def test_an_old_cpu_meets_no_instruction_that_it_lacks(cpu, expected):
    script = """if True:
        from berth.backends.native import _core, why_unavailable
        if reason := why_unavailable():
            print(reason), exit()
        import numpy as np
        plan, ones = _core.Plan("avx2"), np.ones((1, 40), np.float32)
        x = plan.norm(plan.embed(ones), ones[0], ones[0], 1e-5, False)
        plan.linear(plan.attend(x, x, x, 2), ones.astype(np.int8), scales=ones[0, :1])
        output = plan.run(_core.Batch([0], [0], [1], [0], [1]), _core.Pool(2))
        print(_core.instruction_sets(), output.round().tolist())
    """
    assert output_of("qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script) == expected
