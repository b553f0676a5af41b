import builtins
import io
import os

import psutil

from berth.engine.settings import Settings
from tests.support.serving import BERTH, running_server


def test_threads_follow_a_cpu_quota_of_2_on_a_64_core_host(monkeypatch):
    quota, real_open, real_exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists

    def fake_open(path, *arguments, **options):
        return (
            io.StringIO("200000 100000")
            if path == quota
            else real_open(path, *arguments, **options)
        )

    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or real_exists(path))
    monkeypatch.setattr(builtins, "open", fake_open)
    assert Settings().threads == 2


def test_the_tokenizer_starts_no_pool_of_its_own(tiny_repo):
    # On a large host, the tokenizer's pool would take this size by itself.
    env = {"RAYON_NUM_THREADS": "64"}
    command = ["env", "-u", "TOKENIZERS_PARALLELISM", *BERTH]
    flags = ["--repo", tiny_repo, "--model=topics", "--threads=2"]
    with running_server(*flags, command=command, env=env) as server:
        server.post("/v1/classify", json={"inputs": ["rain " * 1000] * 8}).raise_for_status()
        assert psutil.Process(server.process.pid).num_threads() < 64
