"""The built wheel, in an environment of its own that has no torch."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from berth.repository.manifest import read_manifest
from tests.support.serving import run_berth, running_server

PROJECT = Path(__file__).parents[2]


def test_the_wheel_exports_and_serves_from_any_folder(tmp_path, checkpoints):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, PROJECT], check=True)
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env/bin"
    [wheel] = tmp_path.glob("*.whl")
    install = [programs / "pip", "install", "--no-compile", "-c", PROJECT / "constraints.txt"]
    subprocess.run([*install, wheel], check=True)
    assert run_berth("-c", "import torch", command=[programs / "python"]).returncode == 1

    with running_server(checkpoints["stars"], command=[programs / "berth"], cwd=tmp_path) as server:
        reply = server.post("/v1/regress", json={"inputs": "a"}).json()
        assert reply["results"][0]["score"] == pytest.approx(4.7)
        assert "torch" not in server.log.lower()
    checks = read_manifest(tmp_path / "model_repo/stars/1").checks
    names = [check.name for check in checks]
    assert names == ["shortest_length", "longest_length", "ragged_batch", "tokenizer"]
