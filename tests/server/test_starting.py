"""The ports open before the models have loaded."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from tritonclient.grpc import InferenceServerClient

from tests.support.serving import BERTH, wait_until

# In every process of the server, weights cannot be read while this file exists.
SLOW_DISK = """
import os, sys, time

def wait(event, details):
    while event == "open" and str(details[0]).endswith(".data") and os.path.exists(__file__):
        time.sleep(0.02)
sys.addaudithook(wait)
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_it_is_live_and_not_ready_while_it_loads_and_early_requests_wait(
    tiny_repo, repo, tmp_path, workers
):
    shutil.copytree(tiny_repo / "score", repo / "score")
    hold, log = tmp_path / "sitecustomize.py", tmp_path / "log"
    hold.write_text(SLOW_DISK)
    paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    flags = ["--http-port=0", "--grpc-port=0", f"--workers={workers}", "--poll-interval=0"]
    with log.open("w") as file, ThreadPoolExecutor(2) as pool:
        server = subprocess.Popen([*BERTH, "serve", "--repo", repo, *flags], stderr=file, env=env)
        try:
            said = wait_until(lambda: re.search(r"Listening on (\S+) and (\S+),", log.read_text()))
            with (
                httpx.Client(base_url=said[1], trust_env=False, timeout=60) as http,
                InferenceServerClient(said[2]) as grpc,
            ):
                early = pool.submit(http.post, "/v1/regress", json={"inputs": "a"})
                listed = pool.submit(http.get, "/v1/models")
                assert http.get("/health/live").status_code == 200
                assert http.get("/health/ready").json()["code"] == "not_ready"
                assert http.get("/v2/models/score/ready").status_code == 503
                assert (grpc.is_server_live(), grpc.is_server_ready()) == (True, False)
                assert (early.done(), listed.done()) == (False, False)
                assert "Serving on" not in log.read_text()
                hold.unlink()
                assert early.result().json()["version"] == 1
                assert [model["id"] for model in listed.result().json()["data"]] == ["score"]
                assert http.get("/health/ready").status_code == 200
                wait_until(lambda: "Serving on" in log.read_text())
        finally:
            server.kill()
            server.wait()
