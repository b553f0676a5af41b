"""The real Triton server, from NVIDIA's wheel, which `make test` installs."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from load_tests.processes import free_port
from tests.support.serving import wait_until

ENVIRONMENT = Path(__file__).parents[2] / ".venv-triton"
PYTHON = sysconfig.get_python_version()
PACKAGES = ENVIRONMENT / f"lib/python{PYTHON}/site-packages"
HOME = PACKAGES / "pytriton/tritonserver"

needs_nvidia_wheels = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="NVIDIA's wheels are installed only on Linux x86_64",
)


def install_backends(folder):
    assert HOME.exists(), "Triton is not installed. Run: make test"
    stub = HOME / f"python_backend_stubs/{PYTHON}/triton_python_backend_stub"
    if not stub.exists():
        pytest.skip(f"NVIDIA's wheel has no Triton backend for Python {PYTHON}")
    shutil.copytree(HOME / "backends/python", folder / "python")
    Path(shutil.copy(stub, folder / "python")).chmod(0o755)
    (folder / "onnxruntime").mkdir()
    shutil.copy(Path(__file__).with_name("triton_backend.py"), folder / "onnxruntime/model.py")
    (HOME / "bin/tritonserver").chmod(0o755)
    return folder


class Triton:
    def __init__(self, backends, repository, log, *flags, host="127.0.0.1", port=None):
        self.port = port or free_port()
        self.url, self._log, self.process = f"{host}:{self.port}", log, None
        self._command = [
            HOME / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={backends}",
            f"--grpc-address={host}",
            f"--grpc-port={self.port}",
            "--allow-http=false",
            "--allow-metrics=false",
            "--backend-config=python,shm-default-byte-size=1048576",
            *flags,
        ]

    def start(self):
        # The Python backend finds its environment through the first python3 on the PATH.
        libraries = [Path(sys.base_prefix, "lib"), PACKAGES / "nvidia_pytriton.libs"]
        env = {
            "PATH": f"{ENVIRONMENT / 'bin'}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=os.environ | env, start_new_session=True
            )
        wait_until(self._started, 120)
        return self

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        if self.process and self.process.poll() is None:
            regions = psutil.Process(self.process.pid).memory_maps()
            self.signal(signal.SIGKILL)
            self.process.wait()
            for region in regions:  # Killed, it cannot remove its own shared memory.
                if region.path.startswith("/dev/shm/triton_python_backend"):
                    Path(region.path).unlink(missing_ok=True)

    def _started(self):
        log = self._log.read_text()
        assert self.process.poll() is None, log
        return "Started GRPCInferenceService" in log
