"""A real server admits, measures and shares tokenizing, as it does inference."""

import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.serving import running_server, wait_until

# `berth`, except that a huge request stays in its tokenizer thread until the file $GATE exists.
GATED_BERTH = """
import os, runpy, time
from berth.engine.admission import TokenizerThreads

async def run(self, tokenize, characters, *others, run=TokenizerThreads.run):
    def gated():
        while characters > 1_000_000 and not os.path.exists(os.environ["GATE"]):
            time.sleep(0.02)
        return tokenize()

    return await run(self, gated, characters, *others)

TokenizerThreads.run = run
runpy.run_module("berth", run_name="__main__")
"""


def test_huge_texts_are_refused_past_the_wait_and_hold_up_no_smaller_ones(tiny_repo, tmp_path):
    gate, command = tmp_path / "gate", [sys.executable, "-c", GATED_BERTH]
    flags = ["--repo", tiny_repo, "--model=topics", "--threads=2", "--max-queue-wait=2"]
    with (
        running_server(*flags, command=command, env={"GATE": str(gate)}) as server,
        ThreadPoolExecutor(4) as clients,
    ):

        def classify(inputs):
            return server.post("/v1/classify", json={"inputs": inputs, "overflow": "truncate"})

        try:
            huge = [clients.submit(classify, "rain " * 540_000) for _ in range(4)]
            wait_until(lambda: sum(reply.done() for reply in huge) == 3)
            assert server.metric("berth_queue_wait_seconds") > 2
            assert len(classify(["rain " * 200] * 64).json()["results"]) == 64
        finally:
            gate.touch()
        admitted, *refused = sorted((reply.result() for reply in huge), key=lambda r: r.status_code)
        assert admitted.status_code == 200
        assert [reply.json()["code"] for reply in refused] == ["overloaded"] * 3
        assert all(int(reply.headers["retry-after"]) > 0 for reply in refused)
        assert server.metric("berth_queue_wait_seconds") == 0
