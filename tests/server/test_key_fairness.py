"""A real server that one key has filled still answers another."""

import select
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from tests.protocols.test_oip_wire import stub, typed_request
from tests.server.test_connections import connect, post, reply_on
from tests.support.serving import running_server, wait_until

FLOOD, QUIET = (f"key-of-{name:-<12}" for name in ("flood", "quiet"))

# `berth`, except that a token takes 10 ms, and no batch runs until the file $GATE exists.
GATED_BERTH = """
import os, runpy, time
from berth.engine.model import LoadedModel
from berth.engine.scheduler import Scheduler

def run(self, model, taken, cores, run=Scheduler._run):
    print("Batch of", *{job.key_name for job in taken}, flush=True)
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.02)
    run(self, model, taken, cores)

Scheduler._run, LoadedModel.seconds_for = run, lambda self, work: work / 100
runpy.run_module("berth", run_name="__main__")
"""


@pytest.fixture
def flags(tiny_repo, tmp_path):
    (file := tmp_path / "keys").write_text(f"flood {FLOOD}\nquiet {QUIET} masks topics")
    return ["--repo", tiny_repo, f"--api-key-file={file}"]


def status(server, key, path, body):
    return server.post(path, json=body, headers={"Authorization": f"Bearer {key}"}).status_code


def unfinished(key, body):
    """A request that lacks its last byte."""
    return post(body).replace(b"\r\n", f"\r\nAuthorization: Bearer {key}\r\n".encode(), 1)[:-1]


def test_a_full_queue_refuses_the_flood_and_runs_another_key_next_on_each_api(flags, tmp_path):
    gate, command = tmp_path / "gate", [sys.executable, "-c", GATED_BERTH]
    flags += ["--model=topics", "--threads=1", "--max-queue-wait=1"]
    with (
        running_server(*flags, command=command, env={"GATE": str(gate)}) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        ThreadPoolExecutor(2) as clients,
    ):

        def infer(key, texts):
            metadata = [("authorization", f"Bearer {key}")]
            return stub(channel).ModelInfer.future(typed_request("topics", texts), 60, metadata)

        server.headers["Authorization"] = f"Bearer {FLOOD}"
        large = infer(FLOOD, ["rain " * 100] * 100)
        wait_until(lambda: "Batch of flood" in server.log)
        waiting = server.metric("berth_queue_rows")
        for path in ("/v1/classify", "/predict"):
            assert status(server, FLOOD, path, {"inputs": "rain"}) == 429
        assert infer(FLOOD, ["rain"]).code() == grpc.StatusCode.RESOURCE_EXHAUSTED

        over_grpc = infer(QUIET, ["rain"])
        over_http = [
            clients.submit(status, server, QUIET, path, {"inputs": "rain"})
            for path in ("/v1/classify", "/predict")
        ]
        wait_until(lambda: server.metric("berth_queue_rows") == waiting + 3)
        gate.touch()
        assert [reply.result() for reply in over_http] == [200, 200]
        assert over_grpc.code() == large.code() == grpc.StatusCode.OK
        keys = [line.split(None, 2)[2] for line in server.log.splitlines() if "Batch of" in line]
        assert keys[:2] == ["flood", "quiet"]
        assert set(keys[2:]) == {"flood"}


def test_a_key_that_holds_every_connection_shuts_out_only_itself(flags):
    body = {"inputs": "[MASK]"}
    with (
        running_server(*flags, "--model=masks", "--max-connections=4") as server,
        ExitStack() as stack,
    ):
        for _ in range(4):
            stack.enter_context(connect(server)).sendall(unfinished(FLOOD, body))
        wait_until(lambda: status(server, FLOOD, "/v1/fill-mask", body) == 429)
        statuses = [status(server, key, "/v1/fill-mask", body) for key in (QUIET, "wrong") * 2]
        assert statuses == [200, 429] * 2


def test_a_key_that_holds_its_share_of_the_bodies_leaves_room_for_another(flags):
    large = {"inputs": "[MASK]" + " " * 60_000}
    with (
        running_server(*flags, "--model=masks", "--max-pending-bytes=130000") as server,
        connect(server) as one,
        connect(server) as other,
    ):
        for link in (one, other):
            link.sendall(unfinished(FLOOD, large))
        [refused], _, _ = select.select([one, other], [], [], 60)
        assert reply_on(refused)[0] == 429
        assert [status(server, key, "/v1/fill-mask", large) for key in (FLOOD, QUIET)] == [429, 200]
