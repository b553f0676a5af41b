"""The Arm kernels, cross-compiled, and held to their references under QEMU."""

import os
import platform
import runpy
import shutil

import pytest

from tests.native.test_builds import (
    COMPILE,
    PROJECT,
    PYTEST,
    SOURCES,
    build_package,
    needs,
    output_of,
)

ARM = PROJECT / ".venv-arm"
COMPILER = "aarch64-linux-gnu-g++"
SETS = ["neon_i8mm", "neon_dotprod", "neon"]

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, the other tests hold them"),
    needs(shutil.which(COMPILER) and shutil.which("qemu-aarch64"), f"{COMPILER} and qemu-user"),
    needs((ARM / ".installed").exists(), "make .venv-arm/.installed"),
]


@pytest.fixture(scope="module")
def python_on(tmp_path_factory):
    """Runs Debian's Python for Arm on a CPU that QEMU knows, with the cross-compiled core."""
    folder, root = tmp_path_factory.mktemp("arm"), ARM / "root"
    [headers] = root.glob("usr/include/python3.*")
    includes = ["-isystem", headers, "-idirafter", headers.parent]
    build_package(folder, [COMPILER, *COMPILE[1:], *includes], "-O3")

    def run(cpu, *arguments):
        command = ["qemu-aarch64", "-cpu", cpu, "-L", root, root / "usr/bin/python3", *arguments]
        variables = {"PYTHONPATH": f"{folder}:{ARM / 'site'}", "OPENBLAS_CORETYPE": "ARMV8"}
        return output_of(*command, **variables, OPENBLAS_NUM_THREADS="1", BERTH_TEST_EXAMPLES="8")

    return run


@pytest.mark.parametrize("cflags", ["-march=armv8.2-a+crypto", "-mcpu=neoverse-n1"])
def test_the_kernels_compile_though_pythons_cflags_name_a_newer_cpu(cflags, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    flags = [cflags, "-D_FORTIFY_SOURCE=2", *runpy.run_path(PROJECT / "setup.py")["FLAGS"], "-O1"]
    source = SOURCES / "kernels/neon_dotprod.cpp"
    assert not output_of(COMPILER, "-std=c++20", "-Werror", *flags, "-c", source, "-o", os.devnull)


def test_every_instruction_set_gives_its_references_answers(python_on):
    files = [f"tests/native/test_{name}.py" for name in ("matmul", "operations", "plans")]
    chosen = ["-k", "not damaged", "-W", "ignore"]
    printed = python_on("max,sve=off,pauth=off", *PYTEST, "-vv", *files, *chosen)
    for name in SETS:
        assert f"test_int8[{name}] PASSED" in printed


@pytest.mark.parametrize(("cpu", "sets"), [("cortex-a72", SETS[2:]), ("neoverse-n1", SETS[1:])])
def test_an_older_cpu_meets_no_instruction_that_it_lacks(python_on, cpu, sets):
    script = """if True:
        import numpy as np
        from berth.backends.native import _core
        plan, ones = _core.Plan(_core.instruction_sets()[0]), np.ones((1, 40), np.float32)
        x = plan.norm(plan.embed(ones.astype(np.float16)), ones[0], ones[0], 1e-5, False)
        plan.linear(plan.attend(x, x, x, 2), ones.astype(np.int8), scales=ones[0, :1])
        output = plan.run(_core.Batch([0], [0], [1], [0], [1]), _core.Pool(2))
        print(_core.instruction_sets(), output.round().tolist())
    """
    assert python_on(cpu, "-c", script) == f"{sets} [[40.0]]"
