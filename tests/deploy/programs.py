"""The outside programs that `make check-deploy` runs."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]
CHART = PROJECT / "deploy/helm/berth"

_FROM_CONDA = (
    "micromamba create -p DIR -c conda-forge kubernetes-server kubernetes-client kubernetes-helm "
    "etcd docker-compose, and put DIR/bin on the PATH"
)
_FROM_DEBIAN = {
    "buildah": "buildah",
    "prometheus": "prometheus",
    "promtool": "prometheus",
    "unshare": "util-linux",
}


def find(program):
    if path := shutil.which(program):
        return path
    how = f"apt-get install {_FROM_DEBIAN[program]}" if program in _FROM_DEBIAN else _FROM_CONDA
    pytest.fail(f"{program} is not on the PATH. Install it: {how}", pytrace=False)


def attempt(program, *arguments, **options):
    command = [find(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)


def run(program, *arguments, **options):
    done = attempt(program, *arguments, **options)
    assert done.returncode == 0, f"{program} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


@contextmanager
def started(log, program, *arguments):
    with log.open("w") as output:
        command = [find(program), *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
